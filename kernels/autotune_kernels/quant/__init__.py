"""The KV formats and their codecs, on the host and on the device."""

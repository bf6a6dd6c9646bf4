"""An engine's step: decodes, drafts and prompt chunks in one call, over one pool of pages.

The device sorts the sequences by their real lengths. Those with few query rows are *short*, and share their keys out by
stream-K. The *long* ones are cut into pieces, which persistent programs claim. One kernel combines both kinds' pieces.
"""

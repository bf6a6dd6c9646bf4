"""An engine's step: decodes, drafts and prompt chunks in one call, over one pool of pages.

The device sorts the sequences by their real lengths. Those with few query rows are *short*, and go by stream-K. The
*long* ones go by claims.
"""

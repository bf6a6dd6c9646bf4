"""Which program takes which work tile. No other folder decides that.

| schedule | a program takes | suits |
|---|---|---|
| split-KV | one tile of rows, and an equal share of its keys | sequences of one length |
| stream-K | an equal stretch of all the batch's tiles of keys | decodes of any lengths |
| claims | one piece after another, from a counter | prompts and chunks of any lengths |

Each has a kernel that calls a variant's mainloop, `ATTEND`, on the work tiles. It is a plain function here, since
`mainloop` compiles it as Triton or as Gluon, whichever that is.
"""

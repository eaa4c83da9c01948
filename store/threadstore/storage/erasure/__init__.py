"""Erasure: destroy one message in every copy, and nothing else.

`erase` visits a thread and the forks that `lineage` finds. In each, `copies` deletes the message's rows and
`redaction` replaces the recall results that quote it, which `quotations` parses.
"""

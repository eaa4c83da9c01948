"""Views of a transcript that fit a token budget.

A request enters at `compactor`. `views` reads the current view from `state`, and returns it if it fits.
Otherwise `pipeline` creates a `plan`, applies one of the `strategies`, enforces the `budget`, and saves the
result through `checkpoints`.
"""

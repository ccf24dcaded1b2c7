"""Why a step runs in Python."""


class NotRecordable(Exception):
    """Its message completes "The step is not recorded, since"."""

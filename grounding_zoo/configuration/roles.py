"""Roles of config keys. A schema field or a component's constructor argument declares its role with ``Annotated``."""

from enum import Flag, auto


class Role(Flag):
    """How a key may change without invalidating earlier work. A key with no role affects everything.

    Attributes:
        RESUMABLE: It may differ from the checkpoint's value on ``--resume``.
        UNHASHED: It is not part of a study job's cache key.
        RUNTIME: Both of the above. It changes no weight and no metric.
        TEST_TIME: Only evaluation and prediction read it, so study rows that differ only in it share a training.
        INFERENCE_INVARIANT: It does not change what trained weights compute, so it may differ from their config.
    """

    RESUMABLE = auto()
    UNHASHED = auto()
    TEST_TIME = auto()
    INFERENCE_INVARIANT = auto()
    RUNTIME = RESUMABLE | UNHASHED

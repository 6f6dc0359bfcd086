"""The kinds of finding that can be warnings, which are those that a manifest can accept."""

# A test holds this to docs/reference/findings.md. Under `devices = "auto"` every fault on replicas is one.
WARNING_KINDS = frozenset(
    """
    undecided-change optimizer-mismatch layer-mismatch setting-mismatch non-finite-weight negative-variance
    implausible-weight unreadable-training-state input-domain masked-output unsaved-parameter lost-attribute
    no-gradient eval-backward-error train-mode-error not-covered migrated-reference weak-reference
    idle-key saved-argument no-forward

    shared-across-replicas unregistered-module unregistered-tensor created-on-cpu hard-coded-device
    device-mismatch numpy-on-gpu lengths-on-gpu input-not-batched parameters-in-forward output-not-gatherable
    output-keys-differ output-not-batched wrong-batch-dimension replica-mismatch set-up-in-forward
    replica-error gpus-unavailable batch-too-small device-chosen-early unused-parameter skipped-parameter
    scalar-output state-lost shared-state batch-dependent double-backward-error zero-grad-in-forward
    ddp-unavailable non-finite-output non-finite-gradient model-error out-of-memory

    cached-download inexact-change outdated-pin large-pin model-not-written
    """.split()  # noqa: SIM905
)

"""What the replay adapters share. It knows torch, but no model library.

An adapter subclasses `Replay`, and tells its `Attachment` when the model is called and what each router chose.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "replay needs torch: install routed-experts with its `torch` extra", name=error.name
    ) from error

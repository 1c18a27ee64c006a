"""What the replay adapters share. It knows torch, but no model library.

An adapter subclasses `Replay`, and tells its `Attachment` when the model is called and what each router chose.
A *block* is the body of `with force(...)` or `with capture()`, and a *pass* is one forward call of the model.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "replay needs torch: install routed-experts with its `torch` extra", name=error.name
    ) from error

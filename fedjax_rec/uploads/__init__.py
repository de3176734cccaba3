"""What happens to an upload before it arrives. A user's own transform goes in the key `upload.transforms`."""

from collections.abc import Sequence

from fedjax_rec.engine.interface.protocols import Size, Upload, UploadTransform
from fedjax_rec.uploads.privacy import Clip, Damp, Noise

# Each does nothing until its key turns it on.
BUILT_IN: tuple[type[UploadTransform], ...] = (Damp, Clip, Noise)


def chain(own: Sequence[type[UploadTransform]]) -> tuple[type[UploadTransform], ...]:
    """The user's transforms come first on their side of the clip. A subclass of a built-in one takes its place."""
    ours = [next((x for x in own if issubclass(x, built_in)), built_in) for built_in in BUILT_IN]
    return tuple(sorted([*(x for x in own if x not in ours), *ours], key=lambda x: x.after_clip))


__all__ = ["Clip", "Damp", "Noise", "Size", "Upload", "UploadTransform"]

"""What happens to an upload before it arrives. A user's own transform goes in the key `upload.transforms`."""

from collections.abc import Sequence

from fedjax_rec.engine import Size, Upload, UploadTransform

from .compression import Feedback, LowRank, Quantise, Top
from .drop import Drop
from .privacy import Clip, Damp, Noise, RowClip

# In their order. Each does nothing until its key turns it on.
BUILT_IN: tuple[type[UploadTransform], ...] = (RowClip, Damp, Clip, Noise, Feedback, Top, LowRank, Quantise, Drop)


def chain(own: Sequence[type[UploadTransform]]) -> tuple[type[UploadTransform], ...]:
    """The user's transforms come first on their side of the clip and the noise.

    A subclass of a built-in one takes its place.
    """
    ours = [next((x for x in own if issubclass(x, built_in)), built_in) for built_in in BUILT_IN]
    return tuple(
        sorted(
            [*(x for x in own if x not in ours), *ours],
            key=lambda x: (x.after_clip, x.after_clip and not issubclass(x, Noise)),
        )
    )


__all__ = [
    "Clip",
    "Damp",
    "Drop",
    "Feedback",
    "LowRank",
    "Noise",
    "Quantise",
    "RowClip",
    "Size",
    "Top",
    "Upload",
    "UploadTransform",
]

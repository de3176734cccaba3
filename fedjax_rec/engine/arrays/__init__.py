"""Operations on padded arrays, in the forms that XLA runs fastest."""

from .blocks import Params, add_rows, for_each, leading, masked, not_finite, only, over_chunk, put, take, without
from .features import Features, FeatureTable
from .indexing import (
    add_at,
    added_up,
    among_largest,
    count_up_to,
    largest,
    look_up,
    roomy,
    running_count,
    running_sum,
    running_total,
)
from .outer import Outer, Shifted, call, dense, factored, is_outer, scaled, scaled_rows
from .ragged import AVOIDED, BLOCK, HISTORY, MEMBERS, PAIRS, WORKING_SET, Ragged, Spans, is_ragged, resized
from .random import Stream, in_cohort, permute, places_of
from .tiles import WHOLE, Tile

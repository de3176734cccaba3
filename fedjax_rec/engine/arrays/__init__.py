"""Operations on padded arrays, in the forms that XLA runs fastest."""

from fedjax_rec.engine.arrays.blocks import Params, add_rows, for_each, leading, masked, only, put, take
from fedjax_rec.engine.arrays.indexing import add_at, count_up_to, look_up, roomy, running_count, running_sum
from fedjax_rec.engine.arrays.loops import largest
from fedjax_rec.engine.arrays.outer import Outer, call, dense, factored, is_outer, scaled, scaled_rows
from fedjax_rec.engine.arrays.random import Stream, in_cohort, permute

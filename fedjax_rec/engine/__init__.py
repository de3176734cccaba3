"""The compiled round. It knows no method by name."""

from .arrays import (
    Features,
    Outer,
    Params,
    Stream,
    add_rows,
    dense,
    factored,
    in_cohort,
    is_outer,
    leading,
    masked,
    only,
    permute,
    places_of,
    put,
    scaled,
    scaled_rows,
    take,
    without,
)
from .batching.sizing import chunk_clients, class_bounds
from .interface import (
    NORM,
    QUANTILES,
    Aggregator,
    Client,
    Clients,
    Cohort,
    FunctionProbe,
    Method,
    Outcome,
    Parameter,
    Parameters,
    Part,
    Population,
    Privacy,
    Probe,
    Sampler,
    Server,
    Settings,
    Size,
    Streams,
    Survey,
    Tally,
    Upload,
    UploadTransform,
    Values,
    View,
    affine,
    cohort_size,
    is_ours,
    may_be_on,
    overrides,
    own_members,
    stepped_names,
    vouched_for,
    zeroed,
)
from .interface.silo_preset import adam_rate, by_silos
from .keys import (
    COHORT,
    COPIES,
    EVERY_RUN,
    NETWORK,
    OF_UPLOADS,
    OPTIMIZER,
    RECENCY,
    SAM,
    SERVER_STEP,
    STEPS,
    VECTORS,
    WEIGHING,
)
from .local.negatives import Samples
from .local.next_item import NextItem
from .local.optimizers import Linear, adam, first_step
from .local.ratings import Decoys, Ratings, rating_scale
from .local.solvers import conjugate_gradients, inverse, singular_vectors, spectrum
from .local.tasks import ClientData, History, Implicit, Star, Task
from .machine.cache import make_room_for_programs
from .machine.devices import (
    AXIS,
    BY_CLIENT,
    EVERYWHERE,
    make_mesh,
    place,
    use_all_cores,
    warn_of_an_idle_card,
)
from .machine.hardware import (
    budgets,
    compile_ahead,
    compiler_options,
    jit_by_work,
    jit_with,
    repeatable_options,
    set_flags,
)
from .machine.host import host_memory, peak_memory, return_freed_memory
from .plans.given import given_of
from .plans.plan import Makers, Plan
from .plans.storage import Storage, bytes_of, dense_bytes, hidden_bytes, nbytes, row_bytes, score_cost, shapes_of
from .rounds.cohorts import rounds_drawn
from .rounds.state import STATE_SPEC, ClientState, State
from .simulator import Hyper, Simulator, state_to_come

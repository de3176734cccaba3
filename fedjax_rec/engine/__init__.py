"""The compiled round. It knows no method by name."""

from fedjax_rec.engine.arrays import (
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
    put,
    scaled,
    scaled_rows,
    take,
)
from fedjax_rec.engine.batching.sizing import chunk_clients, class_bounds
from fedjax_rec.engine.interface import (
    Aggregator,
    Client,
    FunctionProbe,
    Method,
    Parameter,
    Part,
    Population,
    Probe,
    Server,
    Settings,
    Size,
    Survey,
    Upload,
    UploadTransform,
    Values,
    View,
    cohort_size,
    is_ours,
    may_be_on,
    stepped_names,
    vouched_for,
    zeroed,
)
from fedjax_rec.engine.keys import (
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
from fedjax_rec.engine.local.negatives import Samples
from fedjax_rec.engine.local.optimizers import Linear, adam, first_step
from fedjax_rec.engine.local.solvers import conjugate_gradients, inverse, spectrum
from fedjax_rec.engine.local.tasks import ClientData, Implicit, Task
from fedjax_rec.engine.machine.devices import (
    AXIS,
    BY_CLIENT,
    EVERYWHERE,
    make_mesh,
    place,
    use_all_cores,
    warn_of_an_idle_card,
)
from fedjax_rec.engine.machine.hardware import (
    budgets,
    compiler_options,
    jit_by_work,
    jit_with,
    repeatable_options,
    set_cpu_flags,
)
from fedjax_rec.engine.machine.host import host_memory, peak_memory, return_freed_memory
from fedjax_rec.engine.plans.costs import bytes_of, dense_bytes, hidden_bytes, row_bytes, score_cost
from fedjax_rec.engine.plans.plan import Makers, Plan
from fedjax_rec.engine.plans.storage import Storage, shapes_of
from fedjax_rec.engine.rounds.norms import NORM, QUANTILES
from fedjax_rec.engine.rounds.state import STATE_SPEC, ClientState, LocalCopy, State, most_rounds
from fedjax_rec.engine.simulator import Hyper, Simulator

"""The methods, one a file. Each line below registers one."""

from fedjax_rec.engine import Method

from .calibrated_sam import CalibratedSAM as CalibratedSAM
from .central_mf import CentralMF as CentralMF
from .closed_form import EASE as EASE
from .closed_form import Popularity as Popularity
from .content import Content as Content
from .fcf import FCF as FCF
from .fedalt import FedAlt as FedAlt
from .fedalt import FedSim as FedSim
from .fedapm import FedAPM as FedAPM
from .feddecomp import FedDecomp as FedDecomp
from .fedfm import FedFM as FedFM
from .fedmf import FedMF as FedMF
from .fedncf import FedNCF as FedNCF
from .fedprox import FedProx as FedProx
from .fedrap import FedRAP as FedRAP
from .fedrec import FedRec as FedRec
from .fedrecgel import FedRecGEL as FedRecGEL
from .fpmc import FPMC as FPMC
from .gfcf import GFCF as GFCF
from .gpfedrec import GPFedRec as GPFedRec
from .gru4rec import GRU4Rec as GRU4Rec
from .hstu import HSTU as HSTU
from .ials import IALS as IALS
from .ifedrec import IFedRec as IFedRec
from .lightgcn import LightGCN as LightGCN
from .local import Local as Local
from .perfedrec import PerFedRec as PerFedRec
from .pfedclr import PFedCLR as PFedCLR
from .pfedrec import PFedRec as PFedRec
from .sasrec import SASRec as SASRec
from .scaffold import Scaffold as Scaffold

_CLASSES = [x for x in list(globals().values()) if isinstance(x, type) and issubclass(x, Method) and x is not Method]
METHODS: dict[str, type[Method]] = {m.name: m for m in sorted(_CLASSES, key=lambda m: (not m.federated, m.name))}

__all__ = ["METHODS", *(method.__name__ for method in _CLASSES)]

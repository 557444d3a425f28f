"""How files hold the parts of a joint process, which a model may have as kernel or as noise."""

from ..kernels.declarations import declare_kernel
from ..saving import declare
from .kernel import JointKernel
from .process import _Embedded

declare_kernel(JointKernel)
declare(_Embedded, name="opgp.Embedded")

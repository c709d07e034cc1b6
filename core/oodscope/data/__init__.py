"""Dataset readers, image decoding, and the containers for image sets and model outputs."""

from oodscope.data.image_set import ImageSet
from oodscope.data.readers.locate import open_source
from oodscope.data.readers.outputs_file import OutputsFile
from oodscope.data.set_spec import Role, SetSpec

__all__ = ["ImageSet", "OutputsFile", "Role", "SetSpec", "open_source"]

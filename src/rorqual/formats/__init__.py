"""FP8, FP4 and the packed cache entries. Only this package and its mirrors in the GPU kernels know their bits."""

from rorqual.formats.matrix import Matrix, Storage
from rorqual.formats.quantisers import Q4I, Q4M, Q8, Quantiser
from rorqual.formats.records import FloatRecords, PackedRecords, Records

__all__ = ["Q4I", "Q4M", "Q8", "FloatRecords", "Matrix", "PackedRecords", "Quantiser", "Records", "Storage"]

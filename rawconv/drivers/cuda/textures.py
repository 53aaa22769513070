"""CUDA arrays, and the texture and surface objects over them or over plain memory."""

from ctypes import byref, c_uint64, c_void_p

from rawconv.drivers.backend import Sampling, Texels, Textures
from rawconv.drivers.cuda import api
from rawconv.drivers.cuda.context import Context


class CudaTextures(Textures):
    def __init__(self, context: Context) -> None:
        self._context = context

    def create_array(self, texels: Texels) -> int:
        width, height, depth = (*reversed(texels.shape), 0, 0)[:3]
        flags = api.CUDA_ARRAY3D_SURFACE_LDST
        descriptor = api.CUDA_ARRAY3D_DESCRIPTOR(width, height, depth, _format(texels), texels.channels, flags)
        with self._context.beside_captures():
            return self._context.get(c_void_p, "cuArray3DCreate_v2", byref(descriptor))

    def copy_array(self, array: int, texels: Texels, host: int, *, to_array: bool) -> None:
        width, height, depth = (*reversed(texels.shape), 1, 1)[:3]
        row = width * texels.size
        in_host = api.CopySide(memoryType=api.CU_MEMORYTYPE_HOST, host=host, pitch=row, height=height)
        in_array = api.CopySide(memoryType=api.CU_MEMORYTYPE_ARRAY, array=array)
        sides = (in_host, in_array) if to_array else (in_array, in_host)
        self._context.call("cuMemcpy3D_v2", byref(api.CUDA_MEMCPY3D(*sides, row, height, depth)))

    def create_texture(self, texels: Texels, sampling: Sampling, array: int = 0, address: int = 0) -> int:
        resource = api.CUDA_RESOURCE_DESC(api.CU_RESOURCE_TYPE_ARRAY, array)
        if address:
            *rows, width = texels.shape
            row = width * texels.size
            kind = api.CU_RESOURCE_TYPE_PITCH2D if rows else api.CU_RESOURCE_TYPE_LINEAR
            extent = (width, *rows, row) if rows else (row,)
            resource = api.CUDA_RESOURCE_DESC(kind, address, _format(texels), texels.channels, extent)
        flags = api.CU_TRSF_NORMALIZED_COORDINATES * sampling.unit_coordinates
        flags |= api.CU_TRSF_READ_AS_INTEGER * (not sampling.unit_values)
        modes = (api.AddressMode[sampling.address.upper()],) * 3
        descriptor = api.CUDA_TEXTURE_DESC(modes, api.FilterMode[sampling.filter.upper()], flags)
        with self._context.beside_captures():
            return self._context.get(c_uint64, "cuTexObjectCreate", byref(resource), byref(descriptor), None)

    def create_surface(self, array: int) -> int:
        resource = api.CUDA_RESOURCE_DESC(api.CU_RESOURCE_TYPE_ARRAY, array)
        with self._context.beside_captures():
            return self._context.get(c_uint64, "cuSurfObjectCreate", byref(resource))

    def destroy_array(self, array: int) -> None:
        self._destroy("cuArrayDestroy", array)

    def destroy_texture(self, texture: int) -> None:
        self._destroy("cuTexObjectDestroy", texture)

    def destroy_surface(self, surface: int) -> None:
        self._destroy("cuSurfObjectDestroy", surface)

    def _destroy(self, function: str, handle: int) -> None:
        with self._context.beside_captures():
            self._context.call(function, handle)


def _format(texels: Texels) -> int:
    return api.ARRAY_FORMATS[texels.dtype]

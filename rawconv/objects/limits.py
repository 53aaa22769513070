"""How much the readers take on. Each limit is well above what real libraries hold."""

MAX_UNPACKED_BYTES = 2 << 30  # one decompressed image or bundle
MAX_EXPANSION = 200  # all that is decompressed from a file, over the file's size...
EXPANSION_ALLOWANCE = 256 << 20  # ...once it is more than this
MAX_STREAM_BYTES = 2 << 30  # a pipe, or a text file, which must be read whole
MAX_NESTING = 8  # containers within containers; an archive of objects with compressed bundles has 4
MAX_UNREADABLE = 100_000  # damaged or LTO-IR images in one file, after which it is refused
ALWAYS_SEARCHED_BYTES = 16 << 20  # more host data is searched for objects only on request, or if there are no others
MAX_NAME_BYTES = 1 << 16
MAX_PARAMS = 1 << 15
MAX_SEGMENT_BYTES = 1 << 20  # a kernel's arguments; CUDA allows 32,764 bytes
MAX_METADATA_BYTES = 256 << 20  # an HSACO's MessagePack note
MAX_YAML_BYTES = 16 << 20  # code object v2's note
MAX_DEBUG_BYTES = 1 << 30  # one DWARF section
MAX_TYPE_NESTING = 100  # of structs, arrays, typedefs and qualifiers in debug information
MAX_FIELDS = 2048  # in one struct
MAX_TYPE_MEMBERS = 1 << 17  # the fields and elements of one type, at every depth

"""TensorFlow's AttrValue and the types that it holds. Configs and graphs both use them."""

# Numbered from 1 in this order. Each has a twin, 100 higher, for a reference to such a tensor.
_DATA_TYPES = """
FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16
QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2 FLOAT8_E4M3FN
FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2 FLOAT4_E2M1FN
"""

_DATA_TYPE_ENUM = "enum DataType\n0 DT_INVALID\n" + "".join(
    f"{number} DT_{name}{suffix}\n"
    for first, suffix in ((1, ""), (101, "_REF"))
    for number, name in enumerate(_DATA_TYPES.split(), first)
)

ATTR_VALUE_SOURCE = f"""
{_DATA_TYPE_ENUM}

message AttrValue
    1 list ListValue oneof value
    2 s bytes oneof value
    3 i int64 oneof value
    4 f float oneof value
    5 b bool oneof value
    6 type DataType oneof value
    7 shape TensorShapeProto oneof value
    8 tensor TensorProto oneof value
    9 placeholder string oneof value
    10 func NameAttrList oneof value

message AttrValue.ListValue
    2 s repeated bytes
    3 i repeated int64
    4 f repeated float
    5 b repeated bool
    6 type repeated DataType
    7 shape repeated TensorShapeProto
    8 tensor repeated TensorProto
    9 func repeated NameAttrList

message TensorShapeProto
    2 dim repeated Dim
    3 unknown_rank bool

message TensorShapeProto.Dim
    1 size int64
    2 name string

message TensorProto
    1 dtype DataType
    2 tensor_shape TensorShapeProto
    3 version_number int32
    4 tensor_content bytes
    5 float_val repeated float
    6 double_val repeated double
    7 int_val repeated int32
    8 string_val repeated bytes
    9 scomplex_val repeated float
    10 int64_val repeated int64
    11 bool_val repeated bool
    12 dcomplex_val repeated double
    13 half_val repeated int32
    14 resource_handle_val repeated ResourceHandleProto
    15 variant_val repeated VariantTensorDataProto
    16 uint32_val repeated uint32
    17 uint64_val repeated uint64
    18 float8_val bytes

message ResourceHandleProto
    1 device string
    2 container string
    3 name string
    4 hash_code uint64
    5 maybe_type_name string
    6 dtypes_and_shapes repeated DtypeAndShape

message ResourceHandleProto.DtypeAndShape
    1 dtype DataType
    2 shape TensorShapeProto

message VariantTensorDataProto
    1 type_name string
    2 metadata bytes
    3 tensors repeated TensorProto

message NameAttrList
    1 name string
    2 attr map string AttrValue
"""

import pytest

import rawconv as rc
from rawconv.objects.lookup import find_kernel, match_symbols
from tests.objects.building import ptx_text

FLOAT, DOUBLE = "_ZN2ns5scaleIfLj4EEEvPKT_i", "_ZN2ns5scaleIdLj4EEEvPKT_i"
SYMBOLS = [FLOAT, DOUBLE, "_Z3addPf", "_Z3addPi", "_ZN2ns4copyEv", "copy", "_ZN12_GLOBAL__N_16hiddenEv"]
KERNELS = {symbol: rc.Signature(symbol, ()) for symbol in SYMBOLS}


@pytest.mark.parametrize(
    ("query", "symbol"),
    [
        (FLOAT, FLOAT),
        ("void ns::scale<float, 4u>(float const*, int)", FLOAT),
        ("ns::scale<double,4>(const double *, int)", DOUBLE),
        ("scale<float, 4>", FLOAT),
        ("scale<d*", DOUBLE),
        ("*IfLj*", FLOAT),
        ("add(int*)", "_Z3addPi"),
        ("copy", "copy"),
        ("ns::copy", "_ZN2ns4copyEv"),
        ("hidden", SYMBOLS[-1]),
        ("hid?en", SYMBOLS[-1]),
    ],
)
def test_ways_to_name_a_kernel(query, symbol):
    assert find_kernel(KERNELS, query).name == symbol


def test_aliases_patterns_and_the_only_kernel():
    assert find_kernel(KERNELS, "scale<real>", aliases={"scale<real>": FLOAT}).name == FLOAT
    assert match_symbols(KERNELS, "sc*") == [FLOAT, DOUBLE]
    assert find_kernel({"copy": KERNELS["copy"]}, None).name == "copy"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("add", r"matches 2 kernels.*\n  add\(float\*\)\n  add\(int\*\)$"),
        ("scael", r"no kernel 'scael'. The nearest:\n  void ns::scale<float.*\n  void ns::scale<double.*$"),
        ("cale<float, 4>", "no kernel"),
        (None, "has 7 kernels"),
    ],
)
def test_failures_list_the_candidates(query, message):
    with pytest.raises(rc.LoadError, match=message):
        find_kernel(KERNELS, query)


def test_a_static_kernel_in_relocatable_code_has_its_name_and_types():
    symbol = "__nv_static_24__fed93b76_4_h_cu__Z1f1Pi__Z4samePfi"
    kernel = find_kernel(rc.read(ptx_text(f"{symbol}(.param .u64 y, .param .u32 b)")).images[0].kernels, "same")
    assert (kernel.name, kernel.demangled) == (symbol, "same(float*, int)")
    assert [param.declared for param in kernel.params] == ["float*", "int"]


@pytest.mark.parametrize(
    "query", ["bump", "__main__::bump", "bump(unsigned char*, unsigned int)", "bu*", "*[[]abi:v1]*"]
)
def test_abi_tags_may_be_left_out(query):
    symbol = "_ZN8__main__4bumpB2v1B8cw51cXTLEPhj"
    assert match_symbols([symbol, "other"], query) == [symbol]

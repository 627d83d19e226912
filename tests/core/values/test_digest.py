import numpy as np
import pytest
import torch
from PIL import Image

from prefixkv import InvalidTypeError, InvalidValueError, digest


def assert_all_differ(*values):
    assert len({digest(value) for value in values}) == len(values)


def test_the_same_bytes_as_different_images():
    data = bytes(range(18))
    indexed = [Image.frombytes("P", (6, 3), data) for _ in range(3)]
    for image, shade in zip(indexed, (1, 2, 2)):
        image.putpalette([shade] * 768)
    indexed[2].info["transparency"] = 0
    shapes = [("RGB", (2, 3)), ("RGB", (3, 2)), ("HSV", (3, 2)), ("L", (6, 3))]
    assert_all_differ(*(Image.frombytes(mode, size, data) for mode, size in shapes), *indexed)
    assert digest(indexed[0]) == digest(indexed[0].copy())


def test_type_shape_and_dtype_count():
    zeros = np.zeros(4, np.int16)
    tensors = [torch.zeros(4, dtype=dtype) for dtype in (torch.int16, torch.float16, torch.bfloat16)]
    assert_all_differ(zeros, zeros.reshape(2, 2), zeros.view(np.float16), zeros.tobytes(), zeros.tolist(), *tensors)
    assert_all_differ(1, "1", b"1", 1.0, True, [1], {1: None}, None, -1, 2**70, np.int64(1), torch.tensor(1))
    assert_all_differ(["ab", "c"], ["a", "bc"], [["ab"], "c"], {"a": 1, "b": 2}, {"a": 2, "b": 1})
    assert digest("ab", "c") != digest("a", "bc")


def test_a_memoryview_keeps_its_shape_and_dtype():
    zeros = np.zeros(6, np.uint8)
    assert_all_differ(*map(memoryview, (zeros, zeros.reshape(2, 3), zeros.reshape(3, 2), zeros.view(np.int16))))
    assert digest(memoryview(b"abc")) == digest(b"abc")


def test_a_masked_array_is_not_taken_for_its_data():
    with pytest.raises(InvalidTypeError, match="mask"):
        digest(np.ma.array([1, 2], mask=[False, True]))


def test_memory_layout_and_dict_order_do_not_count():
    values = np.arange(12, dtype=np.int32).reshape(3, 4)
    assert digest(values) == digest(np.asfortranarray(values)) == digest(values.astype(">i4"))
    tensor = torch.arange(12.0, dtype=torch.bfloat16).reshape(3, 4)
    assert digest(tensor.T) == digest(tensor.T.contiguous().requires_grad_()) != digest(tensor.reshape(4, 3))
    assert digest(tensor[1:2, 2]) == digest(torch.tensor([6.0], dtype=torch.bfloat16))
    assert digest(tensor[:0]) != digest(tensor[:, :0])
    assert digest({"a": 1, 2: "b"}) == digest({2: "b", "a": 1})
    assert len(digest()) == 32


@pytest.mark.parametrize("value", [object(), {1}, np.array([None]), torch.zeros(1, device="meta")])
def test_what_has_no_readable_content_is_refused(value):
    with pytest.raises(InvalidTypeError, match="digest"):
        digest(value)


def test_a_container_that_holds_itself_is_refused():
    loop, mapping = [], {}
    loop.append(loop)
    mapping["self"] = mapping
    for value in (loop, mapping):
        with pytest.raises(InvalidValueError, match="nesting"):
            digest(value)

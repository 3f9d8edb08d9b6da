"""The private names that fxinject relies on. A failure here says which one a new release has moved."""

import inspect
import pkgutil
import re

import pytest
import torch

from fxinject.backend import _DYNAMO_SETTINGS
from fxinject.lowering import INDUCTOR_SETTINGS, STEP_SETTINGS
from fxinject.triton_kernels.card import dot_precision


@pytest.mark.parametrize(
    "name",
    [
        "torch._dynamo.eval_frame:innermost_backend",
        "torch._dynamo.convert_frame:ConvertFrame._clone_with_backend",
        "torch._inductor.exc:OperatorIssue.operator_str",
        "torch._inductor.ir:FallbackKernel.codegen_args",
        "torch._inductor.ir:FallbackKernel.codegen_kwargs",
        "torch:_TorchCompileInductorWrapper",
        "torch:_C._dispatch_keys",
        "torch:_foreach_copy_",
        "torch.overrides:_get_current_function_mode_stack",
        "torch.fx.experimental.proxy_tensor:TorchFunctionMetadataMode",
        "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
        "torch.nn.modules.transformer:_detect_is_causal_mask",
        "torch:_C._dispatch_has_kernel_for_dispatch_key",
        "torch:_C._construct_storage_from_data_pointer",
        "torch:_C._set_storage_data_ptr_access_error_msg",
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed:ProcessGroup._device_types",
        "torch.distributed._symmetric_memory:empty",
        "torch.distributed._symmetric_memory:rendezvous",
        "torch.distributed._symmetric_memory:_SymmetricMemory.offset",
        "torch:Tensor._version",
        "torch:ops.aten._weight_int4pack_mm",
        "torch.nn:Module._apply",
        "torch.nn:Module._replicate_for_data_parallel",
        "torch.nn:Module._call_impl",
        "torch.nn:Module._compiled_call_impl",
        "torch._dynamo.side_effects:SideEffects._get_modified_vars",
        "torch._dynamo.guards:GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT",
        "torch._dynamo.guards:GuardManagerWrapper.populate_diff_guard_manager",
        "torch._dynamo.guards:RootGuardManager.add_lambda_guard",
        "torch._inductor.codecache:write_atomic",
        "torch.fx.experimental.proxy_tensor:_extract_tensor_metadata",
        "transformers:GenerationConfig._get_default_generation_params",
        "torch.nn.modules.module:_global_forward_hooks",
        *(
            f"transformers:GenerationMixin.{name}"
            for name in (
                "_beam_search",
                "_get_stopping_criteria",
                "_prefill",
                "_prepare_generation_config",
                "_sample",
                "_update_model_kwargs_for_generation",
                "_valid_auto_compile_criteria",
            )
        ),
        *(f"torch._dynamo.config:{name}" for name in _DYNAMO_SETTINGS),
        *(f"torch._inductor.config:{name}" for name in INDUCTOR_SETTINGS | STEP_SETTINGS),
    ],
)
def test_a_name_is_where_it_was(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(
            f"{name} has moved; update fxinject/torch_internals.py or fxinject/transformers_internals.py"
        )


def test_triton_launches_a_compiled_kernel_as_replays_do():
    jit = pytest.importorskip("triton.runtime.jit")
    call = (
        "kernel.run(grid_0,grid_1,grid_2,stream,kernel.function,kernel.packed_metadata,launch_metadata,"
        "knobs.runtime.launch_enter_hook,knobs.runtime.launch_exit_hook,*bound_args.values())"
    )
    assert call in re.sub(r"\s", "", inspect.getsource(jit.JITFunction.run))


@pytest.mark.parametrize(
    ("precision", "expected"), [("high", "tf32"), ("medium", "tf32"), ("highest", "ieee")]
)
def test_pytorch_reports_its_tf32_setting(precision, expected):
    torch.set_float32_matmul_precision(precision)
    try:
        assert (dot_precision(torch.float32), dot_precision(torch.float16)) == (expected, "ieee")
    finally:
        torch.set_float32_matmul_precision("highest")

"""The parameters of JAX's primitives that our rules know. Any other leaves an equation to JAX."""

from jax.extend.core import JaxprEqn

# They say where or how fast a result is computed, or repeat its shape and type.
_INERT = (
    "sharding out_sharding precision accuracy unroll unique_indices indices_are_sorted is_stable "
    "shape dtype new_sizes new_dtype input_dtype index_dtype preferred_element_type weak_type "
    "memory_space"
)
_READ = {
    "argmax argmin reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or": "axes",
    "cumsum cumprod cummax cummin cumlogsumexp": "axis reverse",
    "reshape squeeze rev": "dimensions",
    "concatenate iota": "dimension",
    "stack unstack": "axis",
    "split": "axis sizes",
    "tile": "reps",
    "pad": "padding_config",
    "transpose": "permutation",
    "broadcast_in_dim": "broadcast_dimensions",
    "slice": "start_indices limit_indices strides",
    "dynamic_slice": "slice_sizes",
    "gather": "dimension_numbers slice_sizes mode fill_value",
    # A plain scatter has an `update_jaxpr` only for `x.at[i].apply(f)`, where it is `f`.
    "scatter": "dimension_numbers mode update_consts",
    "scatter-add scatter-sub scatter-mul scatter-min scatter-max": (
        "dimension_numbers mode update_consts update_jaxpr"
    ),
    "sort": "dimension num_keys",
    "round": "rounding_method",
    "integer_pow": "y",
    "dot_general": "dimension_numbers",
    "sparse_product": "label width transposed",
    "log_determinant": "pencil order",
    "conv_general_dilated": (
        "dimension_numbers window_strides padding lhs_dilation rhs_dilation "
        "feature_group_count batch_group_count"
    ),
    "triangular_solve": "left_side lower transpose_a conjugate_a unit_diagonal",
    "platform_index": "platforms",
    "cond": "branches branches_platforms",
    "scan": "jaxpr length reverse num_consts num_carry ft_in ft_out linear",
}
_KNOWN = {
    name: {*_INERT.split(), *parameters.split()}
    for names, parameters in _READ.items()
    for name in names.split()
}


def is_understood(eqn: JaxprEqn) -> bool:
    """Whether every parameter that is set is one that the rule for this primitive allows for."""
    known = _KNOWN.get(eqn.primitive.name) or _INERT.split()
    return all(value is None or name in known for name, value in eqn.params.items())

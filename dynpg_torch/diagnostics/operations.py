"""Which of torch's primitive (ATen) operations are real-analytic in their float inputs."""

# A list literal would take one line a name.
# ruff: noqa: SIM905

# These read only the shape of their input.
SHAPE_ONLY = frozenset(
    """
    empty_like full_like new_empty new_empty_strided new_full new_ones new_zeros ones_like
    rand_like randint_like randn_like zeros_like
    """.split()
)

# Analytic wherever they are finite. Softplus turns linear past 20, where that is within 3e-9.
ANALYTIC = frozenset(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _batch_norm_no_update _batch_norm_with_update
    _linalg_det _linalg_solve_ex _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_no_training _reshape_alias _safe_softmax
    _scaled_dot_product_flash_attention_for_cpu _softmax _to_copy _trilinear _unsafe_index
    _unsafe_view _weight_norm_interface _fused_rms_norm add addbmm addcdiv addcmul addmm addmv addr
    alias as_strided asinh atan atanh avg_pool2d avg_pool3d baddbmm binary_cross_entropy
    binary_cross_entropy_with_logits bmm cat cholesky_solve clone constant_pad_nd convolution copy
    cos cosh cumprod cumsum detach diag_embed diagonal digamma div dot embedding erf erfc erfinv exp
    exp2 expand expm1 fill flip gather gelu glu index index_add index_copy index_put index_select
    lerp lgamma lift_fresh linalg_cholesky_ex linalg_cross linalg_inv_ex linalg_solve_triangular log
    log10 log1p log2 log_sigmoid_forward logaddexp logcumsumexp logit logsumexp masked_fill
    masked_select mean mish mm mse_loss mul mv native_batch_norm native_dropout native_group_norm
    native_layer_norm neg nll_loss2d_forward nll_loss_forward permute pixel_shuffle prod reciprocal
    reflection_pad1d reflection_pad2d repeat replication_pad1d replication_pad2d roll rsqrt rsub
    scatter scatter_add select sigmoid silu sin sinc sinh slice soft_margin_loss softplus
    special_log_ndtr split split_with_sizes squeeze stack sub sum t tan tanh trace transpose tril
    triu unbind unfold unsafe_split unsqueeze upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d var var_mean view where xlogy zero
    """.split()
)

# Analytic except at a point that a run can reach: a zero under a root, or |x| = 1.
SINGULAR = frozenset(
    "_cdist_forward _euclidean_dist acos acosh asin atan2 hypot sqrt std std_mean".split()
)

# Kinks, jumps and choices.
NON_ANALYTIC = frozenset(
    """
    _prelu_kernel abs adaptive_max_pool2d adaptive_max_pool3d amax amin aminmax argmax argmin
    bernoulli bucketize ceil celu clamp clamp_max clamp_min copysign cummax cummin elu eq floor
    floor_divide fmax fmin fmod frac fractional_max_pool2d ge gt hardshrink hardsigmoid hardswish
    hardtanh heaviside huber_loss kthvalue le leaky_relu lt max max_pool2d_with_indices
    max_pool3d_with_indices maximum median min minimum mode
    multi_margin_loss multilabel_margin_loss_forward multinomial nanmedian ne relu remainder renorm
    round rrelu_with_noise searchsorted sgn sign signbit smooth_l1_loss softshrink sort threshold
    topk trunc
    """.split()
)

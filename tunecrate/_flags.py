"""The keywords of each function. Written from the settings by `python -m scripts.flag_types`."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Literal, Protocol, TypedDict, Unpack, overload

from trainer.commands.results import Comparison, Plan, Plans, Run
from tunecrate._values import Class, Data, Functions, StrPath, Sweep


class SharedFlags(TypedDict, total=False):
    adam8bit: bool | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_epsilon: float | None
    add_tokens: str | Sequence[str] | None
    answer_format: Literal["letter", "text", "index", "number"] | None
    attn_implementation: Literal["flash_attention_2", "varlen", "sdpa", "padded"] | None
    bf16: bool | None
    cache_dir: StrPath | None
    callback: Class | Sequence[Class] | None
    chat_template: StrPath | None
    chat_template_kwargs: str | Mapping[str, object] | None
    classes: bool | None
    columns: str | float | Sequence[str] | Mapping[str, object] | None
    completion_columns: str | Sequence[str] | None
    data: Data | None
    data_weights: str | Sequence[float] | Mapping[str, float] | None
    dataset_config: str | None
    dataset_revision: str | None
    dataset_split: str | None
    dataset_type: Literal["text", "s2s", "hub", "chat"] | None
    deterministic: bool | None
    device_map: Literal["auto"] | None
    device_memory: float | None
    do_eval: bool | None
    do_train: bool | None
    drop_rows: str | Sequence[str] | None
    early_stopping_patience: int | None
    elastic: bool | None
    encoding: str | None
    eval_data: Data | None
    eval_on_start: bool | None
    eval_prompt: str | None
    eval_samples: int | None
    eval_split: str | None
    eval_steps: int | None
    eval_strategy: Literal["no", "steps", "epoch"] | None
    flush_allocator: bool | None
    fp16: bool | None
    fsdp: Literal["full_shard", "shard_grad_op"] | bool | None
    fsdp_transformer_layer_cls_to_wrap: str | None
    fused_layers: bool | None
    global_batch_size: int | None
    gradient_accumulation_steps: int | None
    gradient_checkpointing: bool | None
    group_by_length: bool | None
    hidden_rows: Literal["read", "skip"] | None
    hub_model_id: str | None
    hub_private_repo: bool | None
    ignore_columns: str | Sequence[str] | None
    image_columns: str | Sequence[str] | None
    image_folder: StrPath | None
    kernels: str | Sequence[str] | None
    learning_rate: float | None
    load_best_model_at_end: bool | None
    load_in_4bit: bool | None
    logging_dir: StrPath | None
    logging_steps: int | None
    lr_scheduler_type: Literal["linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"] | None
    master_addr: str | None
    master_port: int | None
    max_grad_norm: float | None
    max_length: int | None
    max_pixels: int | None
    max_runtime: float | str | None
    max_steps: int | None
    method: Class | None
    micro_batch_tokens: int | None
    model: StrPath | None
    model_dir: StrPath | None
    needs_gpu: bool | None
    nnodes: int | None
    node_rank: int | None
    noresize: bool | None
    nproc: int | None
    num_train_epochs: float | None
    objective: Class | None
    offload_activations: bool | None
    optim: Literal["adamw_torch_fused", "adamw_torch", "adamw_8bit", "adamw_bnb_8bit", "sgd"] | None
    output_dir: StrPath | None
    overwrite: bool | None
    packing: bool | None
    peer_timeout: float | None
    per_device_eval_batch_size: int | None
    per_device_train_batch_size: int | None
    prompt_columns: str | Sequence[str] | None
    prompt_template: StrPath | None
    push_to_hub: bool | None
    quantize: Literal["int8", "nf4"] | bool | None
    recipe: StrPath | None
    recompute_layers: int | None
    report_to: str | Sequence[str] | None
    require_gain: bool | None
    revision: str | None
    router_aux_loss_coef: float | None
    run_name: str | None
    save_dtype: Literal["float32", "bfloat16", "float16"] | None
    save_minutes: float | None
    save_steps: int | None
    save_strategy: Literal["no", "steps", "epoch"] | None
    save_total_limit: int | None
    seed: int | None
    share_prefixes: bool | None
    sheet: str | None
    shuffle: bool | None
    similar_labels: Literal["merge", "keep"] | None
    skip_bad_rows: bool | None
    source_max_len: int | None
    stop_at_step: int | None
    system_prompt: str | None
    target_max_len: int | None
    template_date: date | str | None
    tf32: bool | None
    tokenizer: StrPath | None
    tokenizer_revision: str | None
    train_dir: StrPath | None
    train_in_8bit: bool | None
    train_on_inputs: bool | None
    train_vision: bool | None
    trust_remote_code: bool | None
    use_cpu: bool | None
    use_wandb: bool | None
    val_set_size: float | None
    wandb_api_key: str | None
    wandb_log_model: Literal["end"] | bool | None
    wandb_project: str | None
    wandb_watch: Literal["gradients", "parameters", "all"] | bool | None
    warmup_ratio: float | None
    warmup_steps: int | None
    weight_decay: float | None


class SftFlags(SharedFlags, total=False):
    adapter_base: StrPath | None
    base: StrPath | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_expert_r: int | None
    lora_experts: bool | None
    lora_modules_to_save: str | Sequence[str] | None
    lora_r: int | None
    lora_target_modules: str | Sequence[str] | None
    save_merged_model: bool | None
    use_dora: bool | None
    use_lora: bool | None
    use_rslora: bool | None


class DyntrainFlags(SharedFlags, total=False):
    churn_percent: float | None
    max_instant_params: float | None
    non_linear_lr_scale: float | None
    reshuffle_steps: int | None
    rotation_warmup_steps: int | None
    train_non_linear_layers: bool | None


class DpoFlags(SftFlags, total=False):
    beta: float | None
    loss_type: Literal["sigmoid", "ipo", "simpo", "orpo"] | None
    sft_weight: float | None
    simpo_gamma: float | None


class KtoFlags(SftFlags, total=False):
    beta: float | None
    desirable_weight: float | None
    undesirable_weight: float | None


class GrpoFlags(SftFlags, total=False):
    api_key_env: str | None
    beta: float | None
    concurrency: int | None
    environment: str | Callable[[], object] | None
    judge: StrPath | None
    judge_endpoint: str | None
    max_completion_length: int | None
    max_turns: int | None
    num_generations: int | None
    reward: Functions | None
    reward_timeout: float | None
    reward_weights: str | Sequence[float] | None
    sampler_endpoint: str | None
    sampling_batch_size: int | None
    temperature: float | None
    tool_timeout: float | None
    tools: StrPath | Functions | None


class DistillFlags(SftFlags, total=False):
    api_key_env: str | None
    concurrency: int | None
    judge: StrPath | None
    judge_endpoint: str | None
    max_completion_length: int | None
    on_policy: bool | None
    reward: Functions | None
    reward_timeout: float | None
    sampling_batch_size: int | None
    teacher: StrPath | None
    teacher_endpoint: str | None
    teacher_system_prompt: str | None
    teacher_top_k: int | None
    temperature: float | None


class TrainFlags(DpoFlags, KtoFlags, GrpoFlags, DistillFlags, total=False):
    pass


class PreviewFlags(TrainFlags, DyntrainFlags, total=False):
    limit: int | None
    sweep: Sweep | None


class MergeFlags(TypedDict, total=False):
    base: StrPath | None
    base_model: StrPath | None
    cache_dir: StrPath | None
    check: bool | None
    hub_model_id: str | None
    hub_private_repo: bool | None
    model: StrPath | None
    output_dir: StrPath | None
    overwrite: bool | None
    push_to_hub: bool | None
    revision: str | None
    save_dtype: Literal["float32", "bfloat16", "float16"] | None
    tokenizer: StrPath | None
    trust_remote_code: bool | None


class EvalFlags(TypedDict, total=False):
    answer_format: Literal["letter", "text", "index", "number"] | None
    api_key_env: str | None
    attn_implementation: Literal["flash_attention_2", "varlen", "sdpa", "padded"] | None
    base: StrPath | None
    base_model: StrPath | None
    bf16: bool | None
    cache_dir: StrPath | None
    chat_template: StrPath | None
    chat_template_kwargs: str | Mapping[str, object] | None
    classes: bool | None
    columns: str | float | Sequence[str] | Mapping[str, object] | None
    compare: bool | None
    completion_columns: str | Sequence[str] | None
    concurrency: int | None
    data: Data | None
    dataset_config: str | None
    dataset_revision: str | None
    dataset_split: str | None
    dataset_type: Literal["text", "s2s", "hub", "chat"] | None
    deterministic: bool | None
    drop_rows: str | Sequence[str] | None
    encoding: str | None
    endpoint: str | None
    environment: str | Callable[[], object] | None
    fail_over: str | float | Sequence[str] | Mapping[str, object] | None
    fail_under: str | float | Sequence[str] | Mapping[str, object] | None
    forgetting: bool | None
    fp16: bool | None
    generate: bool | None
    hidden_rows: Literal["read", "skip"] | None
    ignore_columns: str | Sequence[str] | None
    image_columns: str | Sequence[str] | None
    image_folder: StrPath | None
    include_path: StrPath | None
    judge: StrPath | None
    judge_endpoint: str | None
    limit: int | None
    max_length: int | None
    max_new_tokens: int | None
    max_pixels: int | None
    max_turns: int | None
    metric: Functions | None
    micro_batch_tokens: int | None
    noresize: bool | None
    num_fewshot: int | None
    output_dir: StrPath | None
    overwrite: bool | None
    per_device_eval_batch_size: int | None
    prompt: str | None
    prompt_columns: str | Sequence[str] | None
    prompt_template: StrPath | None
    quantize: Literal["int8", "nf4"] | bool | None
    revision: str | None
    seed: int | None
    share_prefixes: bool | None
    sheet: str | None
    similar_labels: Literal["merge", "keep"] | None
    skip_bad_rows: bool | None
    source_max_len: int | None
    system_prompt: str | None
    target_max_len: int | None
    tasks: str | Sequence[str] | None
    temperature: float | None
    template_date: date | str | None
    tf32: bool | None
    tokenizer: StrPath | None
    tokenizer_revision: str | None
    tool_timeout: float | None
    tools: StrPath | Functions | None
    top_p: float | None
    train_on_inputs: bool | None
    trust_remote_code: bool | None
    use_cpu: bool | None


class PredictFlags(TypedDict, total=False):
    answer_format: Literal["letter", "text", "index", "number"] | None
    api_key_env: str | None
    attn_implementation: Literal["flash_attention_2", "varlen", "sdpa", "padded"] | None
    base: StrPath | None
    base_model: StrPath | None
    bf16: bool | None
    cache_dir: StrPath | None
    chat_template: StrPath | None
    chat_template_kwargs: str | Mapping[str, object] | None
    classes: bool | None
    columns: str | float | Sequence[str] | Mapping[str, object] | None
    completion_columns: str | Sequence[str] | None
    concurrency: int | None
    dataset_config: str | None
    dataset_revision: str | None
    dataset_split: str | None
    dataset_type: Literal["text", "s2s", "hub", "chat"] | None
    deterministic: bool | None
    drop_rows: str | Sequence[str] | None
    encoding: str | None
    endpoint: str | None
    fp16: bool | None
    hidden_rows: Literal["read", "skip"] | None
    ignore_columns: str | Sequence[str] | None
    image_columns: str | Sequence[str] | None
    image_folder: StrPath | None
    max_length: int | None
    max_new_tokens: int | None
    max_pixels: int | None
    micro_batch_tokens: int | None
    noresize: bool | None
    nproc: int | None
    overwrite: bool | None
    per_device_eval_batch_size: int | None
    prompt_columns: str | Sequence[str] | None
    prompt_template: StrPath | None
    quantize: Literal["int8", "nf4"] | bool | None
    revision: str | None
    seed: int | None
    share_prefixes: bool | None
    sheet: str | None
    similar_labels: Literal["merge", "keep"] | None
    skip_bad_rows: bool | None
    source_max_len: int | None
    system_prompt: str | None
    target_max_len: int | None
    temperature: float | None
    template_date: date | str | None
    tf32: bool | None
    tokenizer: StrPath | None
    tokenizer_revision: str | None
    top_p: float | None
    train_on_inputs: bool | None
    trust_remote_code: bool | None
    use_cpu: bool | None


class AuditFlags(TypedDict, total=False):
    attn_implementation: Literal["flash_attention_2", "varlen", "sdpa", "padded"] | None
    base: StrPath | None
    base_model: StrPath | None
    bf16: bool | None
    cache_dir: StrPath | None
    data: Data | None
    deterministic: bool | None
    fp16: bool | None
    limit: int | None
    micro_batch_tokens: int | None
    per_device_eval_batch_size: int | None
    quantize: Literal["int8", "nf4"] | bool | None
    revision: str | None
    share_prefixes: bool | None
    tf32: bool | None
    tokenizer: StrPath | None
    trust_remote_code: bool | None
    use_cpu: bool | None


class ServeFlags(TypedDict, total=False):
    base: StrPath | None
    base_model: StrPath | None
    cache_dir: StrPath | None
    check: bool | None
    context: int | None
    engine: Literal["llama.cpp", "vllm"] | None
    host: str | None
    port: int | None
    quantization: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k"] | None
    revision: str | None
    tokenizer: StrPath | None
    trust_remote_code: bool | None


class ChatFlags(TypedDict, total=False):
    attn_implementation: Literal["flash_attention_2", "varlen", "sdpa", "padded"] | None
    base: StrPath | None
    base_model: StrPath | None
    bf16: bool | None
    cache_dir: StrPath | None
    chat_template: StrPath | None
    chat_template_kwargs: str | Mapping[str, object] | None
    compare: bool | None
    deterministic: bool | None
    environment: str | Callable[[], object] | None
    fp16: bool | None
    max_new_tokens: int | None
    max_pixels: int | None
    max_turns: int | None
    micro_batch_tokens: int | None
    noresize: bool | None
    per_device_eval_batch_size: int | None
    prompt_template: StrPath | None
    quantize: Literal["int8", "nf4"] | bool | None
    revision: str | None
    seed: int | None
    share_prefixes: bool | None
    system_prompt: str | None
    temperature: float | None
    template_date: date | str | None
    tf32: bool | None
    tokenizer: StrPath | None
    tokenizer_revision: str | None
    tool_timeout: float | None
    tools: StrPath | Functions | None
    top_p: float | None
    trust_remote_code: bool | None
    use_cpu: bool | None


class ExportFlags(TypedDict, total=False):
    base: StrPath | None
    base_model: StrPath | None
    cache_dir: StrPath | None
    chat_template: StrPath | None
    chat_template_kwargs: str | Mapping[str, object] | None
    check: bool | None
    data: Data | None
    hub_model_id: str | None
    hub_private_repo: bool | None
    limit: int | None
    max_new_tokens: int | None
    max_pixels: int | None
    noresize: bool | None
    output_dir: StrPath | None
    overwrite: bool | None
    prompt_template: StrPath | None
    push_to_hub: bool | None
    quantization: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k"] | None
    revision: str | None
    system_prompt: str | None
    template_date: date | str | None
    tokenizer: StrPath | None
    tokenizer_revision: str | None
    trust_remote_code: bool | None


class CompareFlags(TypedDict, total=False):
    answer_format: Literal["letter", "text", "index", "number"] | None
    api_key_env: str | None
    attn_implementation: Literal["flash_attention_2", "varlen", "sdpa", "padded"] | None
    bf16: bool | None
    cache_dir: StrPath | None
    chat_template: StrPath | None
    chat_template_kwargs: str | Mapping[str, object] | None
    classes: bool | None
    columns: str | float | Sequence[str] | Mapping[str, object] | None
    completion_columns: str | Sequence[str] | None
    concurrency: int | None
    data: Data | None
    dataset_config: str | None
    dataset_revision: str | None
    dataset_split: str | None
    dataset_type: Literal["text", "s2s", "hub", "chat"] | None
    deterministic: bool | None
    drop_rows: str | Sequence[str] | None
    encoding: str | None
    endpoint: str | None
    environment: str | Callable[[], object] | None
    fp16: bool | None
    hidden_rows: Literal["read", "skip"] | None
    ignore_columns: str | Sequence[str] | None
    image_columns: str | Sequence[str] | None
    image_folder: StrPath | None
    judge: StrPath | None
    judge_endpoint: str | None
    limit: int | None
    max_length: int | None
    max_new_tokens: int | None
    max_pixels: int | None
    max_turns: int | None
    metric: Functions | None
    micro_batch_tokens: int | None
    noresize: bool | None
    output_dir: StrPath | None
    per_device_eval_batch_size: int | None
    prompt_columns: str | Sequence[str] | None
    prompt_template: StrPath | None
    quantize: Literal["int8", "nf4"] | bool | None
    share_prefixes: bool | None
    sheet: str | None
    similar_labels: Literal["merge", "keep"] | None
    skip_bad_rows: bool | None
    source_max_len: int | None
    system_prompt: str | None
    target_max_len: int | None
    template_date: date | str | None
    tf32: bool | None
    tokenizer_revision: str | None
    tool_timeout: float | None
    tools: StrPath | Functions | None
    train_on_inputs: bool | None
    trust_remote_code: bool | None
    use_cpu: bool | None


class VerifyFlags(TypedDict, total=False):
    data: Data | None
    replay: bool | None
    steps: int | None


class DoctorFlags(TypedDict, total=False):
    cache_dir: StrPath | None
    checks: str | Sequence[str] | None
    output_dir: StrPath | None
    use_cpu: bool | None


class SftFunction(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: None = ..., **flags: Unpack[SftFlags]) -> Run: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: None = ..., **flags: Unpack[SftFlags]) -> Plan: ...
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: Sweep, **flags: Unpack[SftFlags]) -> Comparison: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: Sweep, **flags: Unpack[SftFlags]) -> Plans: ...
    @overload
    def __call__(self, *, dry_run: bool | None = ..., sweep: Sweep | None = ..., **flags: Unpack[SftFlags]) -> Run | Plan | Comparison | Plans: ...


class DyntrainFunction(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: None = ..., **flags: Unpack[DyntrainFlags]) -> Run: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: None = ..., **flags: Unpack[DyntrainFlags]) -> Plan: ...
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: Sweep, **flags: Unpack[DyntrainFlags]) -> Comparison: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: Sweep, **flags: Unpack[DyntrainFlags]) -> Plans: ...
    @overload
    def __call__(self, *, dry_run: bool | None = ..., sweep: Sweep | None = ..., **flags: Unpack[DyntrainFlags]) -> Run | Plan | Comparison | Plans: ...


class DpoFunction(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: None = ..., **flags: Unpack[DpoFlags]) -> Run: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: None = ..., **flags: Unpack[DpoFlags]) -> Plan: ...
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: Sweep, **flags: Unpack[DpoFlags]) -> Comparison: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: Sweep, **flags: Unpack[DpoFlags]) -> Plans: ...
    @overload
    def __call__(self, *, dry_run: bool | None = ..., sweep: Sweep | None = ..., **flags: Unpack[DpoFlags]) -> Run | Plan | Comparison | Plans: ...


class KtoFunction(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: None = ..., **flags: Unpack[KtoFlags]) -> Run: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: None = ..., **flags: Unpack[KtoFlags]) -> Plan: ...
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: Sweep, **flags: Unpack[KtoFlags]) -> Comparison: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: Sweep, **flags: Unpack[KtoFlags]) -> Plans: ...
    @overload
    def __call__(self, *, dry_run: bool | None = ..., sweep: Sweep | None = ..., **flags: Unpack[KtoFlags]) -> Run | Plan | Comparison | Plans: ...


class GrpoFunction(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: None = ..., **flags: Unpack[GrpoFlags]) -> Run: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: None = ..., **flags: Unpack[GrpoFlags]) -> Plan: ...
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: Sweep, **flags: Unpack[GrpoFlags]) -> Comparison: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: Sweep, **flags: Unpack[GrpoFlags]) -> Plans: ...
    @overload
    def __call__(self, *, dry_run: bool | None = ..., sweep: Sweep | None = ..., **flags: Unpack[GrpoFlags]) -> Run | Plan | Comparison | Plans: ...


class DistillFunction(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: None = ..., **flags: Unpack[DistillFlags]) -> Run: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: None = ..., **flags: Unpack[DistillFlags]) -> Plan: ...
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: Sweep, **flags: Unpack[DistillFlags]) -> Comparison: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: Sweep, **flags: Unpack[DistillFlags]) -> Plans: ...
    @overload
    def __call__(self, *, dry_run: bool | None = ..., sweep: Sweep | None = ..., **flags: Unpack[DistillFlags]) -> Run | Plan | Comparison | Plans: ...


class TrainFunction(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: None = ..., **flags: Unpack[TrainFlags]) -> Run: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: None = ..., **flags: Unpack[TrainFlags]) -> Plan: ...
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: Sweep, **flags: Unpack[TrainFlags]) -> Comparison: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: Sweep, **flags: Unpack[TrainFlags]) -> Plans: ...
    @overload
    def __call__(self, *, dry_run: bool | None = ..., sweep: Sweep | None = ..., **flags: Unpack[TrainFlags]) -> Run | Plan | Comparison | Plans: ...

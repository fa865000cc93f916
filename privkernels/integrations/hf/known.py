"""The options and losses of transformers and TRL that are known to keep the guarantee."""

# Under any value, unless CHOICES lists the values.
OPTIONS = frozenset(
    """
    output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate
    lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1
    adam_beta2 adam_epsilon optim_target_modules gradient_accumulation_steps
    average_tokens_across_devices max_grad_norm bf16 bf16_full_eval fp16_full_eval tf32
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode
    liger_kernel_config use_cache torch_empty_cache_steps logging_strategy logging_steps
    logging_first_step log_on_each_node logging_nan_inf_filter log_level log_level_replica
    disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id
    trackio_static_space_id eval_strategy eval_steps eval_delay per_device_eval_batch_size
    prediction_loss_only eval_on_start eval_do_concat_batches eval_use_gather_object
    eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model save_strategy
    save_steps save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token
    hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision load_best_model_at_end
    metric_for_best_model greater_is_better ignore_data_skip
    restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu
    accelerator_config parallelism_config dataloader_drop_last dataloader_num_workers
    dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names
    train_sampling_strategy length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb
    ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config
    skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank

    sortish_sampler predict_with_generate generation_max_length generation_num_beams
    generation_config

    model_init_kwargs trust_remote_code router_aux_loss_coef chat_template_path dataset_text_field
    dataset_kwargs dataset_num_proc eos_token pad_token max_length truncation_mode shuffle_dataset
    packing_strategy pad_to_multiple_of eval_packing completion_only_loss assistant_only_loss
    loss_type activation_offloading padding_free

    disable_dropout precompute_ref_log_probs precompute_ref_batch_size loss_weights ld_alpha
    f_divergence_type f_alpha_divergence_coef label_smoothing beta discopop_tau
    ref_model_mixup_alpha ref_model_sync_steps
    """.split()  # noqa: SIM905
)
_CHOICES = {
    # These step once, on the gradient that they find.
    "optim": """
        adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adafactor
        adamw_anyprecision adamw_torch_4bit adamw_torch_8bit ademamix sgd adagrad adamw_bnb_8bit
        adamw_8bit ademamix_8bit lion_8bit lion_32bit paged_adamw_32bit paged_adamw_8bit
        paged_ademamix_32bit paged_ademamix_8bit paged_lion_32bit paged_lion_8bit rmsprop
        rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit galore_adamw galore_adamw_8bit
        galore_adafactor grokadamw schedule_free_radam schedule_free_adamw schedule_free_sgd
        apollo_adamw stable_adamw
        """,
    # SFT's two and DPO's. These are a mean of one loss for each record.
    "loss_type": """
        nll dft sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard apo_zero apo_down
        discopop sigmoid_norm udpo
        """,
    "f_divergence_type": "reverse_kl forward_kl js_divergence alpha_divergence",
    # These only order the rows, so Poisson draws can take their place.
    "train_sampling_strategy": "random sequential group_by_length",
}
CHOICES = {name: values.split() for name, values in _CHOICES.items()}

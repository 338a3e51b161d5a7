"""Which flags go together."""

from trainer.options import FLAGS, wrong_call

_FLAGS_OF_STRATEGY = {
    "mirrored": ("replicas",),
    "tpu": ("tpu", "tpu_name", "zone", "project", "limits"),
}
_FLAGS_OF_TRAINING = ("holdout", "eval_files", "eval_only", "warm_start", "rehearse", "strategy")


def uses_jax() -> bool:
    """Tells whether the flags ask for JAX, and not TensorFlow."""
    return FLAGS.framework == "jax"


def is_for_tpu() -> bool:
    """Tells whether the job runs on a TPU, or is rehearsed for one."""
    return FLAGS.strategy == "tpu" or FLAGS.rehearse


def serves() -> bool:
    """Tells whether the flags ask for scores or an export."""
    return bool(FLAGS.predict or FLAGS.export)


def check_call(arguments: list[str]) -> None:
    """Ends the script if `CONFIG FILE...` and the flags contradict each other."""
    if len(arguments) < 2 - serves():
        wrong_call("Give a config and at least one data file.")
    if FLAGS.holdout and FLAGS.eval_files:
        wrong_call("Give --holdout or --eval_files, not both.")
    if FLAGS.trained_on and not FLAGS.holdout:
        wrong_call("--trained_on is for --holdout.")
    if FLAGS.eval_only and not FLAGS.model_dir:
        wrong_call("--eval_only needs the --model_dir of a trained model.")
    if FLAGS.eval_only and FLAGS.warm_start:
        wrong_call("--warm_start is for training. Leave it or --eval_only out.")
    if FLAGS.rehearse and FLAGS["strategy"].present and FLAGS.strategy != "tpu":
        wrong_call("--rehearse stands in for --strategy=tpu. Leave --strategy out.")
    if FLAGS.rehearse and FLAGS["replicas"].present and uses_jax():
        wrong_call("The emulator has one device for each core. Leave --replicas out.")
    for strategy, names in _FLAGS_OF_STRATEGY.items():
        for name in names:
            if FLAGS[name].present and FLAGS.strategy != strategy and not FLAGS.rehearse:
                wrong_call(f"--{name} is for --strategy={strategy}, or --rehearse.")
    if FLAGS.predictions and not FLAGS.predict:
        wrong_call("--predictions takes the scores of --predict FILE.")
    if serves():
        _check_serving(has_files=len(arguments) > 1)


def refuse_serving() -> None:
    """Ends the script if it is to serve as well as train on several hosts or a TPU."""
    if serves():
        wrong_call(
            "--predict and --export run on one machine. Leave them out here, and afterwards run: "
            "train.py CONFIG --model_dir=DIR --predict=FILE --export=DIR."
        )


def _check_serving(has_files: bool) -> None:
    if FLAGS.strategy in ("tpu", "multi_worker") and not FLAGS.rehearse:
        refuse_serving()
    if not has_files and not FLAGS.model_dir:
        wrong_call("Give the --model_dir of a trained model, or data files to train on.")
    for name in () if has_files else _FLAGS_OF_TRAINING:
        if FLAGS[name].value != FLAGS[name].default:
            wrong_call(f"--{name} needs data files after the config. To serve, leave it out.")
    if has_files and FLAGS.predict and not FLAGS.predictions:
        wrong_call("The metrics go to standard output, so name a file with --predictions.")
    if FLAGS.predictions and not FLAGS.predictions.lower().endswith((".csv", ".parquet")):
        wrong_call("--predictions must end in .csv or .parquet.")
    for name in ("predictions", "export"):
        if "://" in (FLAGS[name].value or ""):
            wrong_call(f"--{name} writes to this machine's disk. Copy it to the bucket afterwards.")

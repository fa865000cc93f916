"""The examples that end each command's help: a simple one, and one that goes further."""

_TABLE = "--data visits.csv --label readmitted"
_IMAGES = "--data images/"

EXAMPLES = {
    "train plain": [f"{_TABLE} --out run", f"{_IMAGES} --model resnet20 --augment --epochs 30"],
    "train dpsgd": [
        f"{_TABLE} --unit patient --epsilon 3 --out run",
        "--data chats.jsonl --model hf:distilbert/distilgpt2 --unit customer --epsilon 8",
    ],
    "train dpcap": [
        "--data scenes --out run",
        "--data train.tar --encoder hf:facebook/dinov2-small --epsilon 8",
    ],
    "train pdsgd": [f"{_TABLE} --out run", f"{_TABLE} --sigma 0.04 --record"],
    "train cmim": [f"{_IMAGES} --out teacher", f"{_IMAGES} --model resnet20 --epochs 30"],
    "train pkd": [f"{_IMAGES} --teacher runs/plain-1", f"{_IMAGES} --teacher resnet20 --model cnn"],
    "train infoscissors": [f"{_IMAGES} --out run", f"{_IMAGES} --link-bits 64 --devices 2"],
    "train advreg": [f"{_TABLE} --out run", f"{_TABLE} --adversary-weight 10"],
    "train selena": [f"{_TABLE} --out run", f"{_TABLE} --submodels 10 --left-out 4"],
    "train hamp": [f"{_TABLE} --out run", f"{_TABLE} --epochs 6"],
    "train kd": [f"{_IMAGES} --teacher runs/plain-1", f"{_IMAGES} --teacher resnet20 --loss dkd"],
    "train nasty": [f"{_IMAGES} --out teacher", f"{_IMAGES} --teacher runs/plain-1"],
    "train split": [f"{_IMAGES} --out run", f"{_IMAGES} --model resnet20 --devices 2"],
    "train vip": ["--data scenes --out run", "--data train.tar --init start --epsilon 8"],
    "train synthetic": ["--out start", "--model tiny --steps 2000 --out start"],
    "describe": [
        "visits.csv --label readmitted --out schema.json",
        "visits.csv --label readmitted --unit patient --epsilon 0.5 --out schema.json",
    ],
    "eval": ["run", "run --data other-visits.csv"],
    "predict": [
        "run --data new-visits.csv --out answers.csv",
        "run --data questions.jsonl --max-new-tokens 64",
    ],
    "probe": ["run --data labelled.npz", "run --data images/ --shots 1 5"],
    "compare": ["strict loose", "strict loose --audits --out comparison.html"],
    "audit membership": ["run", "run --shadows 16 --cache shadows"],
    "audit distillation": ["teacher", "teacher --student cnn --queries other-images/"],
    "audit inversion": ["run", "run --passive-only --victims 16"],
    "audit extraction": ["run", "run --share 0.25 --references 127"],
    "audit deniability": ["run", "run --model net.py:make"],
    "tune dpsgd": [
        f"{_TABLE} --unit patient --epsilon 3 --out run",
        f"{_IMAGES} --epsilon 8 --factors 0.2 1 5 --share 0.1",
    ],
    "tune pdsgd": [_TABLE, f"{_TABLE} --sigmas 0.01 0.02 --tolerance 0.01"],
    "tune dpcap": ["--data scenes", "--data train.tar --simulate 16 --lrs 0.001 0.002"],
    "export": ["run --format onnx", "split-run --out parts"],
    "epsilon": [
        "--units 20000 --epsilon 3 --epochs 20",
        "--units 20000 --batch-size 1000 --epochs 20 --noise-multiplier 1.5",
    ],
    "bench": ["--suite ops", "--suite steps --device cuda"],
    "info": [""],
}

import pytest

from relax.config.flags import Parser, parse_settings, sections
from relax.config.settings import Settings
from relax.errors import UsageError


def parse(*argv):
    parser = Parser("relax train", "Trains.", "relax train")
    parser.add_argument("config", nargs="?")
    return parse_settings([str(word) for word in argv], parser, Settings)


@pytest.fixture
def yaml_file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "c.yaml"

    return write


def test_flags_override_the_file_and_a_number_that_yaml_reads_as_text_is_a_number(yaml_file):
    file = yaml_file("lr: 1e-6\nnum-rollout: 7\nseed: 3\nrollout_shuffle: true\n")
    settings, _ = parse(file, "--seed=4", "--no-rollout-shuffle", "--rollout-top-k", "-1")
    assert (settings.lr, settings.num_rollout, settings.seed, settings.rollout_shuffle) == (1e-6, 7, 4, False)


def test_a_file_saved_by_a_windows_editor(yaml_file):
    text = "lr: 0.5\r\nsystem_prompt: Café €\r\n"
    assert parse(yaml_file(text, "utf-8-sig"))[0].system_prompt == "Café €"
    for encoding, line in (("utf-16", 1), ("cp1252", 2)):
        with pytest.raises(UsageError, match=f"line {line}: this is not UTF-8 text"):
            parse(yaml_file(text, encoding))


def test_data_flags_add_up_and_replace_the_files(yaml_file):
    flags = "--prompt-data a b --prompt-data c --eval-prompt-data x 1 --eval-prompt-data y 2 x 3"
    settings, _ = parse(yaml_file("prompt_data: z\n"), *flags.split())
    assert (settings.prompt_data, settings.eval_prompt_data) == (["a", "b", "c"], {"x": "3", "y": "2"})
    assert parse("--prompt-data", "a", yaml_file("lr: 0.5\n"))[0].prompt_data == "a"
    with pytest.raises(UsageError, match="several paths without names"):
        parse("--eval-prompt-data", "a", "--eval-prompt-data", "b")


def test_a_reward_on_the_command_line_replaces_the_files(yaml_file):
    settings, _ = parse(yaml_file("rm_type: f1\neval_rm_type: exact\n"), "--custom-rm-path", "mine.py:score")
    assert (settings.rm_type, settings.eval_rm_type, settings.custom_rm_path) == (None, None, "mine.py:score")


def test_a_path_may_be_relative_to_the_file(yaml_file, tmp_path):
    for name in ("rows.csv", "mine.py"):
        (tmp_path / name).touch()
    text = (
        "prompt_data: rows.csv\neval_prompt_data: {a: rows.csv}\ncustom_rm_path: mine.py:f\nhf_checkpoint: org/name\n"
    )
    settings, _ = parse(yaml_file(text))
    assert settings.prompt_data == settings.eval_prompt_data["a"] == str(tmp_path / "rows.csv")
    assert (settings.custom_rm_path, settings.hf_checkpoint) == (f"{tmp_path}/mine.py:f", "org/name")


def test_the_command_line_of_a_gpu_run_script():
    settings, _ = parse(
        *("--resource", '{"actor": [1, 8], "rollout": [1, 8]}', "--advantage-estimator", "grpo", "--fully-async"),
        *("--sglang-mem-fraction-static", "0.7", "--sglang-cuda-graph-bs", "1", "2", "--sglang-disable-radix-cache"),
        *(
            "--eval-prompt-data",
            "aime",
            "a.jsonl",
            "gsm",
            "g.jsonl",
            "--use-health-check",
            "--megatron-to-hf-mode",
            "raw",
        ),
    )
    assert (settings.train_backend, settings.rollout_backend) == ("megatron", "sglang")
    assert settings.sglang_args == {
        "mem-fraction-static": ["0.7"],
        "cuda-graph-bs": ["1", "2"],
        "disable-radix-cache": [],
    }
    assert settings.eval_prompt_data == {"aime": "a.jsonl", "gsm": "g.jsonl"}
    assert (settings.max_staleness, settings.use_tis) == (1, True)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--rollout-batchsize 4", "no setting --rollout-batchsize. Did you mean --rollout-batch-size?"),
        ("--num_rollout 4", "Did you mean --num-rollout?"),
        ('--multimodal-keys {"sound":"a"}', "not one of image, video, audio"),
        ("--algorithm grop", "Did you mean grpo?"),
        ("--lr fast", "--lr: input should be a valid number"),
        ("--lr nan", "--lr: input should be a finite number"),
        ("--lr", "--lr: expected one argument"),
        ("--resource {actor}", "--resource takes JSON"),
        ("--global-batch-size 24", "does not divide the 64 samples"),
        ("--partial-rollout --max-staleness 0", "--max-staleness cannot be 0"),
        ("--eval-prompt-data a b c", "NAME PATH pairs"),
        ("nowhere.yaml", "cannot read the settings file nowhere.yaml"),
    ],
)
def test_bad_flags(argv, message):
    with pytest.raises(UsageError) as refusal:
        parse(*argv.split())
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nnum_rolout: 3\n", "line 2: there is no setting num_rolout. Did you mean num_rollout?"),
        ("lr: 1\nseed: 1\nlr: 2\n", "line 3: lr was already given on line 1"),
        ("seed: 1\nnum_rollout: many\n", "line 2: num_rollout: input should be a valid integer"),
        ("seed: 1\n\tlr: 2\n", "line 2: not valid YAML"),
        ("- seed\n", "is not a settings file"),
        ("seed: !!python/object/apply:os.getpid []\n", "line 1: not valid YAML"),
        ("seed: &a [*a]\n", "once its aliases are expanded"),
    ],
)
def test_bad_files(yaml_file, text, message):
    with pytest.raises(UsageError) as refusal:
        parse(yaml_file(text))
    assert message in str(refusal.value)


def test_every_setting_is_in_one_section_and_has_help():
    declared = [(name, field) for _, fields in sections(Settings) for name, field in fields.items()]
    assert sorted(name for name, _ in declared) == sorted(Settings.model_fields)
    assert [name for name, field in declared if not field.description] == []

"""Failures of the job's own code, data, model and settings."""

from relax.logs.causes.entry import Cause

JOB = (
    Cause(
        "import_error",
        "A module is missing, or lacks a name. Install it in the image that every node runs, or ship it with "
        "WORKING_DIR, and check PYTHONPATH: the node that failed may differ from the one you submitted from.",
        definite=r"""
            ModuleNotFoundError|\bImportError\b|No module named|cannot import name|PackageNotFoundError
            Error while finding module specification|cannot open shared object file
        """,
        guesses=r"(?:is not installed|please install|pip install)[^@]* @",
        own=r"pip install|cannot use the reward .* has no function",
        often_benign=True,
    ),
    Cause(
        "nan_loss",
        "The loss, the gradient or the logits stopped being finite. Resume from an earlier checkpoint with a lower "
        "--lr, prefer bf16 to fp16, and look for NaN rewards and empty responses. `relax doctor RUN` says more.",
        definite=r"""
            found (?:NaN|Inf) in|Unexpected result -?(?:nan|inf)|returned nan values|loss scale already at minimum
            probability tensor contains either|total norm .* is non-finite|FloatingPointError
            (?:loss|grad\w*|norm|logits?) (?:is|are|became|was|were|contains?|has) (?:-?nan|-?inf|no[nt].?finite)\b
            \b(?:NaN|non-?finite)(?: or Inf|/Inf)? (?:values? )?(?:detected|encountered|found|loss|gradients?)\b
            \bNaNs? in (?:the )?(?:loss|grad|logits)
            (?:Detected|encountered) (?:errors during sampling! )?(?:NaN|non-?finite)|but found invalid values
        """,
        waits=r"""(?:loss|grad.norm)['"]?[:= ] *(?:tensor\(|np\.float\d+\()?-?nan\b|loss['"]?[:= ] *-?inf\b""",
        keywords=r"\bNaNs?\b|\b(?:non-?|not )finite\b",
        own=r"log-probs are NaN|computed NaN logits",
        explains=("cuda_error", "unknown"),
    ),
    Cause(
        "context_overflow",
        "A sequence is longer than the model or the engine allows. Keep --rollout-max-prompt-len plus "
        "--rollout-max-response-len within the context length, filter long prompts, or cap the turns of an episode.",
        definite=r"""
            (?:longer|larger|greater) than (?:the )?(?:model's )?(?:max(?:imum)?|context)[ _](?:\w+[ _]){0,2}len
            exceeds? (?:the )?(?:model's )?(?:max(?:imum)?|context)[ _](?:\w+[ _]){0,2}(?:len|window|tokens|position)
            maximum context length is|context_length_exceeded|ContextWindowExceeded|is too long and exceeds limit
            (?:prompt|input|sequence)[ _]?(?:length|len)\b.* (?:exceeds|is longer than|is too long|is larger than)
            max_token_len must be greater than the sequence length|(?:prompt|input) is too long
            max_(?:new_)?tokens must be at least \d, got -
        """,
        keywords=r"\btoo long\b|context (?:length|window)|max_(?:model|seq|prompt|context)_len",
        own=r"prompts are over the limit|is longer than the model's context",
        explains=("unknown", "cuda_error", "shape_mismatch"),
        often_benign=True,
    ),
    Cause(
        "shape_mismatch",
        "Tensors do not have the shapes or names that the model expects. Check that the model's settings, the "
        "checkpoint and the tokenizer or processor all belong to the same model, and that truncation has not cut "
        "image tokens.",
        definite=r"""
            (?:size|shape)s? mismatch|mismatch(?:ed|ing)? (?:in )?(?:tensor )?(?:shape|size)|shapes cannot be multiplied
            The (?:expanded )?size of (?:the )?tensor .* must match|Sizes of tensors must match
            is invalid for input of size
            features and \w+ tokens do not match|stack expects each tensor to be equal size|could not (?:be )?broadcast
            shape of the mask .* does not match|doesn't match the broadcast shape|Expected input batch_size .* to match
            Error\(s\) in loading state_dict|Attempted to load weight .* into parameter|Trying to set a tensor of shape
            split_with_sizes expects|Split sizes doesn't match|start \(\d+\) \+ length \(\d+\) exceeds dimension size
            Given normalized_shape|Tensors must have same number of dimensions|Size does not match at dimension
            (?:shapes?|dimensions?) .*(?:do(?:es)? ?n[o']t match|must match)|must have shape|batch dimension mismatch
            torch\.Size\(.*(?:!=| vs\.? |expected).*torch\.Size\(|ignore_mismatched_sizes
        """,
        guesses=r"^AssertionError[^@]* @ [^@]*assert [^@]*\.(?:shape|size\()|^\S*Error[^@]*torch\.Size\(",
        keywords=r"\bshapes?\b|\bdimensions?\b|\bsize of\b|expected size|length.*(?:!=|mismatch|not match)",
        own=r"but the model's is|lacks? (?:the tensor|\d+ (?:tensors|of its weights))|^Check which model file",
        often_benign=True,
    ),
    Cause(
        "missing_file",
        "A path does not exist on the node that needed it, or cannot be read there. Check its spelling, make it "
        "absolute, and put it on storage that every node mounts. A wrong model path is taken for a Hub id.",
        definite=r"""
            FileNotFoundError|No such file or directory|NotADirectoryError|IsADirectoryError|\[Errno 13\]
            Repo id must (?:be in the form|use alphanumeric)|is not a local folder and is not a valid model
            does not appear to have a file named|no file named \S+.* found in|Can't load (?:the )?\w+ (?:for|of) '
            (?:Repository|Entry|Revision|Dataset|DataFiles)NotFoundError|Incorrect path_or_model_id
            (?:\b(?:path|file|dir|directory|folder|checkpoint)\b|\w/\w).*(?:does ?n[o']t exist|\bnot exists?\b)
            (?:file|path|directory|checkpoint) (?:\S+ )?(?:was |is )?not found
            /\S+ is not a (?:valid )?(?:directory|file)
            Cannot find any model weights|is not a distributed checkpoint|Unrecognized model in .* Should have a
            (?:could ?n[o']t|cannot|unable to) find (?:the |any |a )?(?:metadata file|checkpoint|file|data file)
        """,
        guesses=r"""
            ^AssertionError[^@]* @ [^@]*(?:os\.path\.(?:exists|isdir|isfile)|\.exists\(\)|\.is_(?:dir|file)\(\))
        """,
        keywords=r"local directory|\bno (?:such|checkpoint)\b",
        own=r"""
            there is no (?:Python |such )?(?:file|folder)|\bcannot see |holds no (?:checkpoint|tokenizer)
            lacks its weights
            is not a folder, and could not be downloaded|no such file
        """,
        often_benign=True,
    ),
    Cause(
        "bad_data",
        "A data file or one of its rows is not what the job expects. `relax data show FILE` prints the rows as they "
        "are understood; check --input-key and --label-key, and that every row has the same fields and types.",
        definite=r"""
            \bArrow(?:Invalid|NotImplementedError|TypeError|CapacityError)|DatasetGeneration\w*Error|\bCastError
            Parquet magic bytes not found|JSON parse error|Couldn't cast array|pandas\.errors\.(?:Parser|EmptyData)Error
            UnidentifiedImageError|image file is truncated|DecompressionBombError|Conversation roles must alternate
            jinja2\.exceptions\.(?:Template|Undefined)Error|TextEncodeInput must be|text input must be of type
            Column .* (?:not in the dataset|doesn't exist)|(?:dataset|dataloader) is empty
            num_samples should be a positive
        """,
        guesses=r"""
            ^KeyError: '(?:prompt|label|messages|question|input|content|role|images?|chosen|rejected|problem)'
            ^KeyError: '(?:reward_model|ground_truth|data_source|extra_info|context_messages)'
            ^[^@]* @ [^@]*(?:/datasets?/|datasets?\.py|utils/data\.py|/data_utils|/pandas/io/|chat_template)
            ^[^@]* @ [^@]*<template>|not implemented for data_source
            DecodeError.* @ .*(?:dataset|/data\.py|read_file|load_data|jsonl)
        """,
        keywords=r"\bdata ?sets?\b|\bcolumns?\b|\bparquet\b|\bjsonl\b",
        own=r"""
            ^[^:]*\.(?:jsonl?|[ct]sv|parquet|txt)(?:\.gz)?[,: ]|^[^:]*, (?:line|row) \d+|^a row's |the first row's is
            are not those that the checkpoint was trained on
        """,
        often_benign=True,
    ),
    Cause(
        "bad_config",
        "A setting is unknown, out of range or at odds with another. Correct the one that the line names; "
        "`relax check` with the same flags finds most of these without starting anything.",
        definite=r"""
            error: (?:unrecognized arguments|argument |the following arguments are required|ambiguous option)
            omegaconf\.errors\.|hydra\.errors\.(?:Config|Missing|Override)|Could not (?:override|append to config)
            Key '\S+' (?:is )?not in (?:struct|')|Missing mandatory value|Error parsing override|LexerNoViableAlt
            (?:not|must be|should be) (?:evenly )?(?:divisible|divided|a multiple)|is not equal to micro_batch_per_gpu
            yaml\.\w+\.(?:Scanner|Parser|Constructor)Error|validation errors? for \w*(?:Config|Settings|Arg)
            Some specified arguments are not used|User-specified (?:max_model_len|context_length) .* is greater than
            only support equal chunk|Error: No such option
        """,
        guesses=r"""
            ^(?:Value|Assertion|NotImplemented)Error[^@]* @ [^@]*(?:arguments|_args|arg_utils|config\w*)\.py
            ^(?:Value|Assertion|NotImplemented)Error[^@]* @ [^@]*in _?(?:validate|verify|check)\w*_(?:args|config)
            ^AssertionError[^@]* @ [^@]*(?:assert .*\b(?:args|config|cfg)\.\w|in __(?:post_)?init__ assert .*[<>%])
            ^AssertionError[^@]* @ [^@]*assert [^@]*(?:batch_size|parallel_size|world_size|num_layers|\blr|_steps)
            ^\S*(?:Value|Assertion|NotImplemented)Error[^@]*(?: --[a-z]|batch.size|parallel|mutually exclusive)
            Error: (?:Unknown|Unsupported|Invalid) \w+[ _](?:type|mode|estimator|backend|strategy)
        """,
        keywords=r"\bconfig|not compatible with|must be (?:set|specified|one of)|only supports?\b|requires? setting",
        own=r"^--[a-z]|parallel layout does not fit|^there is no (?:flag|setting|data)\b",
        often_benign=True,
    ),
    Cause(
        "user_code_error",
        "Python code raised, most often a reward function, a tool or a hook, or because of a value that one returned. "
        "The context shows where. `relax check` with the same flags calls the reward without starting a job.",
        guesses=r"""
            ^(?:Type|Attribute|Name|UnboundLocal|Index|Key|ZeroDivision|Syntax|Indentation|Recursion|Overflow)Error
            ^ValueError: (?:could not convert|invalid literal|(?:too many|not enough) values|math domain|.*empty seq)
            ^re\.(?:error|PatternError)|^json\.decoder\.|^StopIteration
            @ .*(?:reward|grader|scorer|compute_score|custom|/user_|/my_|/tools?/|/recipes?/|plugin)
        """,
        own=r"""
            ^the (?:reward|episodes) failed|^cannot use the reward|^the filter \S+ (?:raised|returned)
            ^the sample strategy
        """,
        explains=("nccl_error", "native_crash"),
    ),
)

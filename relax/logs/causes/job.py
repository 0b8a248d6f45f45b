"""Failures of the job's own code, data, model and settings."""

from relax.logs.causes.entry import NOT_USERS, Cause

# The words with which a framework's own check refuses a setting.
_DEMAND = (
    r"\b(?:must|should|requires?|required|cannot (?:both|be (?:used|set|enabled))|only|please|"
    r"invalid|unknown|unsupported|incompatible|"
    r"(?:not|n't) (?:be )?(?:support|allow|enabl|set|provid)\w*)\b| --[a-z]"
)

JOB = (
    Cause(
        "import_error",
        "A module is missing, or lacks a name. Install it in the image that every node runs, or ship it with "
        "WORKING_DIR, and check PYTHONPATH: the node that failed may differ from the one you submitted from.",
        definite=r"""
            ModuleNotFoundError|\bImportError\b|No module named|cannot import name|PackageNotFoundError
            Error while finding module specification|cannot open shared object file
            Failed to find C compiler|Python\.h: No such file
            CUDA_HOME (?:environment variable is not set|does not exist)
            Ninja is required|: command not found$|No dot product attention backend is available
            failed to be imported|Failed to import .* because of the following error|Could not find nvcc
            cannot find -l(?:cuda|python)
            Error loading module|Error locating target|CalledProcessError: Command '\['\S*\b(?:gcc|g\+\+|cc|nvcc)'
        """,
        guesses=r"(?:is not installed|please install|pip install)[^@]* @",
        own=r"pip install|cannot use the reward .* has no function",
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
            GatedRepoError|access a gated repo|Stale file handle|Read-only file system|HFValidationError
            \[Errno 5\] Input/output error|PermissionError: \[Errno 1\] .*: '/|Transport endpoint is not connected: '
        """,
        guesses=r"""
            ^AssertionError[^@]* @ [^@]*(?:os\.path\.(?:exists|isdir|isfile)|\.exists\(\)|\.is_(?:dir|file)\(\))
        """,
        keywords=r"local directory|\bno (?:such|checkpoint)\b",
        own=r"""
            there is no (?:Python |such )?(?:file|folder)|\bcannot see |holds no (?:checkpoint|tokenizer|config)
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
            offset overflow while concatenating|Failed to (?:read|load|decode) (?:the )?(?:image|video|audio)
            moov atom not found
            absolute aspect ratio must be smaller|must be larger than factor|No user query found in messages
            EmptyDatasetError
        """,
        guesses=r"""
            ^KeyError: '(?:prompt|label|messages|question|input|content|role|images?|chosen|rejected|problem)'
            ^KeyError: '(?:reward_model|ground_truth|data_source|extra_info|context_messages|raw_prompt)'
            ^[^@]* @ [^@]*(?:/datasets?/|datasets?\.py|utils/data\.py|/data_utils|/pandas/io/|chat_template)
            ^[^@]* @ [^@]*<template>|not implemented for data_source
            DecodeError.* @ .*(?:dataset|/data\.py|read_file|load_data|jsonl)
            ^NotImplementedError[^@]* @ [^@]*in _?default_compute_score
        """,
        keywords=r"\bdata ?sets?\b|\bcolumns?\b|\bparquet\b|\bjsonl\b",
        own=r"""
            ^[^:]*\.(?:jsonl?|[ct]sv|parquet|txt)(?:\.gz)?[,: ]|^[^:]*, (?:line|row) \d+|^a row's |the first row's is
            are not those that the checkpoint was trained on
        """,
        overrides=r"""
            ^KeyError: '(?:reward_model|ground_truth|data_source|extra_info)' @ framework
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
            AF_UNIX path length cannot exceed|ipc path .* is longer than|Expandable segments are not compatible
            Cannot find primary config|Primary config (?:directory|module) .*not found|api_key not configured
            No API key configured
            Incorrect API key
            When connecting to an existing cluster, .* must not be provided|Maybe you called ray\.init twice
            Please don't set ROCR_VISIBLE_DEVICES|environment variable \w+ expected, but not set
            trust_remote_code=True`? to
            CommError: .*(?:401|403|permission)
        """,
        guesses=r"""
            ^(?:Value|Assertion|NotImplemented)Error[^@]* @ [^@]*(?:arguments|_args|arg_utils|config\w*)\.py
            ^(?:Value|Assertion|NotImplemented)Error[^@]* @ [^@]*in _?(?:validate|verify|check)\w*_(?:args|config)
            ^AssertionError[^@]* @ [^@]*(?:assert .*\b(?:args|config|cfg)\.\w|in __(?:post_)?init__ assert .*[<>%])
            ^AssertionError[^@]* @ [^@]*assert [^@]*(?:batch_size|parallel_size|world_size|num_layers|\blr|_steps)
            ^\S*(?:Value|Assertion|NotImplemented)Error[^@]*(?: --[a-z]|batch.size|parallel|mutually exclusive)
            Error: (?:Unknown|Unsupported|Invalid) \w+[ _](?:type|mode|estimator|backend|strategy)
            ^AttributeError: '(?:Namespace|DictConfig)' object has no
        """,
        keywords=r"\bconfig|not compatible with|must be (?:set|specified|one of)|only supports?\b|requires? setting",
        own=r"""
            parallel layout does not fit|^there is no (?:flag|setting|data)\b
            ^verl's main_ppo takes|^the shape flags|as the run directory: |has no chat.template
            not a causal language model
            Relax cannot (?:give|update)|only a LoRA adapter|not a trainer that Relax knows|Windows line endings
        """,
        fallback=rf"""
            ^(?:Attribute|Type|Name|UnboundLocal|ZeroDivision|Key|NotImplemented)Error[^@]* @ framework
            (?:same (?:device|dtype)|expected scalar type|only support fp16|not (?:yet )?supported)[^@]* {NOT_USERS}
            ^(?:Value|Assertion|Runtime)Error[^@]*(?:{_DEMAND})[^@]* @ framework
            ^(?:Value|Assertion)Error[^@]*(?:{_DEMAND})[^@]* @ library
            ^(?:Value|Assertion)Error[^@]* {NOT_USERS} [^@]*in (?:__(?:post_)?init__|_?(?:validate|verify)\w*)
            does not require grad and does not have a grad_fn
            Expected to (?:mark a variable ready|have finished reduction)
            mixed torch\.Tensor and DTensor|no DeviceMesh|does not have a sharding strategy
            with padding_side='right'|transformer layer class to wrap|Recomputed values for the following tensors
            'weight' must be 2-D|setStorage: sizes .* storage of size 0
        """,
        overrides=r"""
            tokenizer\.chat_template is not set
        """,
        often_benign=True,
    ),
    Cause(
        "user_code_error",
        "Your Python code raised, most often a reward function, a tool or a hook, or returned a wrong value. "
        "The context shows where. `relax check` with the same flags calls the reward without starting a job.",
        guesses=r"""
            ^(?:Type|Attribute|Name|UnboundLocal|Index|Key|ZeroDivision)Error.* @ user
            ^(?:Syntax|Indentation|Recursion|Overflow)Error.* @ user
            ^ValueError: (?:could not convert|invalid literal|(?:too many|not enough) values|math|.*empty seq).* @ user
            ^(?:re\.(?:error|PatternError)|json\.decoder\.|StopIteration).* @ user
            @ user .*(?:reward|grader|scorer|compute_score|custom|/user_|/my_|/tools?/|/recipes?/|plugin)
            ^\S*Error[^@]* @ [^@]*-packages/(?:math_verify|sympy|latex2sympy\w*)/
            ^TypeError: (?:cannot pickle|Could not serialize)
        """,
        # A framework trips over what a reward returned, or over its signature.
        overrides=r"""
            ^TypeError: (?:compute_score|\w*reward\w*)\(\) |^AssertionError: \w+: len\(lst\)=
            ^(?:Type|Key)Error[^@]* @ framework [^@]*(?:reward_manager/|rm_hub/|in \w*(?:reward|std_metrics)\w* )
        """,
        own=r"""
            ^the (?:reward|episodes) failed|^cannot use the reward|^the filter \S+ (?:raised|returned)
            ^the sample strategy
        """,
        explains=("nccl_error", "native_crash"),
    ),
)

"""Training itself goes wrong: its numbers, its sequences or its supply of samples."""

from relax.logs.causes.entry import Cause

TRAINING = (
    Cause(
        "nan_loss",
        "The loss, the gradient or the logits stopped being finite. `relax explain RUN --step N` runs that step "
        "again, and names the samples, the term of the loss and the layer. Then resume from an earlier checkpoint: "
        "without those samples, with a lower --lr, or in bf16 instead of fp16. `relax doctor RUN` shows what led up "
        "to it.",
        definite=r"""
            found (?:NaN|Inf) in|Unexpected result -?(?:nan|inf)|returned nan values|loss scale already at minimum
            probability tensor contains either|total norm .* is non-finite|FloatingPointError
            (?:loss|grad\w*|norm|logits?) (?:is|are|became|was|were|contains?|has) (?:-?nan|-?inf|no[nt].?finite)\b
            \b(?:NaN|non-?finite)(?: or Inf|/Inf)? (?:values? )?(?:detected|encountered|found|loss|gradients?)\b
            \bNaNs? in (?:the )?(?:loss|grad|logits)
            (?:Detected|encountered) (?:errors during sampling! )?(?:NaN|non-?finite)|but found invalid values
            invalid multinomial distribution
            (?:rewards?|advantages?|log.?probs?) (?:is|are|contains?|has) (?:NaN|non-?finite)\b
            Out of range float values are not JSON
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
            (?:prompt|input|sequence)s? (?:\(.*\) )?(?:is |are )?(?:longer than|exceeds?) .*(?:max\w*|limit|context)
            sequence_length=\d+ is larger than max_length|leaves? no room (?:for|to) (?:generat|a response)
        """,
        keywords=r"\b(?:is|are) too long\b|context (?:length|window)|max_(?:model|seq|prompt|context)_len",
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
            is not in \w+'s batch.size|Mismatch in `?(?:image|video)`? token count
            Attempted to assign .* multimodal tokens to
            Incorrect \w+ shape|Dimension out of range|index \d+ is out of bounds for (?:dimension|axis)
            inhomogeneous shape
            length \d+ is not equal to batch size|input array dimensions .* must match
            input arrays must have same number
        """,
        guesses=r"""
            ^AssertionError[^@]* @ [^@]*assert [^@]*\.(?:shape|size\()|^\S*Error[^@]*torch\.Size\(
            ^KeyError: '[\w.]+\.(?:weight|bias)\w*'|There is no module or parameter named|Unknown parameter name
        """,
        keywords=r"\bshapes?\b|\bdimensions?\b|\bsize of\b|expected size|length.*(?:!=|mismatch|not match)",
        own=r"but the model's is|lacks? (?:the tensor|\d+ (?:tensors|of its weights))|^Check which model file",
        fallback=r"""
            ^(?:Assertion|Value|Runtime)Error[^@]*(?:mismatch|same (?:number|size)|\blen\(|\blengths?\b|\bnumel\b)
            ^AssertionError @ [^@]*assert [^@]*len\([^@]*==
        """,
        often_benign=True,
    ),
    Cause(
        "all_groups_filtered",
        "Dynamic sampling dropped nearly every group, since its responses all had the same reward. Read a few. If all "
        "are wrong, check the reward and the response limit, or use easier data or a larger model; if all are right, "
        "use harder data. If some groups do pass, allow more rounds: --max-filtered-groups, or verl's "
        "max_num_gen_batches.",
        definite=r"""
            Generated too many\b|(?:num_gen_batches|num_try_make_batch)=\d+ >= |No sample is kept after filtering
            Dynamic sampling has reached the maximum|max(?:imum)?\b.*(?:resampl|dynamic.sampling).*(?:reached|exceeded)
            (?:Exiting|Terminating) training loop due to hitting dynamic sampling limit
            \ball (?:\d+ |the )?(?:groups|prompts|samples|rollouts|trajectories) (?:\w+ ){0,3}filtered
            No (?:valid |usable )?(?:groups|samples|rollouts|trajectories) (?:\w+ ){0,2}after (?:\w+ )?filtering
            \ball (?:\w+ )?(?:groups|prompts|rollouts)\b.*(?:zero (?:advantage|variance|std)|(?:identical|same) reward)
            \bconsecutive (?:empty|zero.trainable) batches
            (?:batch|dataset) is empty after (?:\w+ )?(?:reward|group|advantage) filter
            \b(?:every|all) (?:\w+ )?(?:group|rollout)s? (?:\w+ ){0,2}(?:dropped|rejected) by (?:\w+ ){0,3}filter
        """,
        waits=r"(?:num_gen_batches|num_try_make_batch)=(?:[3-9]\d|\d{3,})\. (?:Keep|Continue) generating",
        own=r"groups were all dropped",
        often_benign=True,
    ),
    Cause(
        "doctor_halt",
        "The doctor stopped the run, as --doctor-halt asks. `relax doctor RUN` gives the evidence and the remedies.",
        own=r"^halted by --doctor-halt",
    ),
    Cause(
        "ended_early",
        "The job ended with no failure, but well before its last step. If nothing stopped it, the data ran out: "
        "dynamic sampling uses several batches of prompts for a step, so the epochs end before the planned steps do. "
        "Raise the number of epochs (verl's trainer.total_epochs), and resume.",
        symptoms=r"""
            CANCELLED AT .* DUE TO TIME LIMIT
            Received \S*(?:SIGTERM|SIGHUP|15|1) death signal|SignalException: Process \d+ got signal: (?:15|1)\b
            Job entrypoint command failed with exit code (?:143|-15)\b|stopping training early
            exiting program after (?:receiving|[\d.]+ min)
            There seems (?:not to be|to be not) a single sample in your epoch_iterator
        """,
        explains=("native_crash", "node_lost", "unreachable_address", "unknown"),
    ),
)

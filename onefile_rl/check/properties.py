"""What a check reports on. A mistake in one property can echo in later ones, so the order matters."""

from typing import NamedTuple


class Property(NamedTuple):
    claim: str
    causes: str  # the usual mistakes, likeliest first
    continuous_only: bool = False


PROPERTIES = {
    "sampling": Property(
        "actions are drawn at random, and independently",
        "the likeliest action taken in training; noise drawn once and reused; a generator seeded again",
    ),
    "direction": Property(
        "an action that pays more becomes likelier",
        "the loss's sign; an inverted ratio; a missing step, or a detached log-prob; rewards or advantages "
        "in another order than their actions; shapes [B] and [B, 1] broadcast together",
    ),
    "resets": Property(
        "an env is reset when its episode ends", "a reset only on terminated, or only on truncated"
    ),
    "alignment": Property(
        "observations, actions and rewards line up",
        "the next observation stored in place of the one acted on; rewards a step off; a column shuffled or "
        "flattened on its own; the observation from a reset dropped; probabilities used as logits",
    ),
    "seeds": Property(
        "every env and episode gets its own random numbers",
        "one seed for all the envs; a seed passed to every reset",
    ),
    "bounds": Property(
        "actions stay within the bounds, and can reach them",
        "no clipping before the env's step; clipping or squashing to [-1, 1] with no rescaling",
        continuous_only=True,
    ),
    "dimensions": Property(
        "every dimension of an action learns",
        "a log-prob that leaves dimensions out; one mean for all of them",
        continuous_only=True,
    ),
    "clip": Property(
        "the clip bounds an update",
        "old log-probs recomputed and not stored, so that the ratio is always 1; the clipped term unused, "
        "or max in place of min; a clamp with no min, or with wrong limits; log-probs averaged over "
        "dimensions",
    ),
    "trust region": Property(
        "an update keeps to --max-kl",
        "a line search that does not measure the KL; a step that is too long; a KL averaged over dimensions",
    ),
    "gradients": Property(
        "a step follows its own gradient", "a missing zero_grad; an earlier batch that is learnt from again"
    ),
    "log-probs": Property(
        "log-probs are those of the actions as they were drawn",
        "old log-probs of other rows; the clipped action stored in place of the sample; noise of another "
        "shape or scale than the log-prob assumes; a log-prob with no normalizer; a softmax taken twice, or "
        "over the batch",
    ),
    "spread": Property(
        "a continuous policy learns its spread",
        "a log std that is not a Parameter, or not in the optimizer; noise that is not scaled by it",
        continuous_only=True,
    ),
    "entropy": Property(
        "the entropy bonus keeps a policy wide",
        "the bonus's sign; a bonus that is detached or left out; a sum over the batch, or a mean over "
        "dimensions",
    ),
    "risk": Property(
        "gains and losses count alike",
        "advantages clamped at zero; a log-ratio used as the ratio; only the best samples kept",
    ),
    "endings": Property(
        "nothing crosses the end of an episode",
        "the ending's mask missing from the trace or from the next value; a done flag one step off; "
        "only one of terminated and truncated ending the trace",
    ),
    "discount": Property(
        "a reward k steps later counts γ^k",
        "γ left out or applied twice; the recursion run forwards, or not at all",
    ),
    "rewards": Property(
        "a reward keeps its sign",
        "a mean subtracted from the rewards, which makes living a cost",
    ),
    "lambda": Property("λ shortens the trace as it should", "λ left out or applied twice"),
    "critic": Property(
        "the critic learns values, and advantages use them",
        "a critic that gets no gradient; a target other than advantage plus value; shapes [B] and [B, 1] "
        "broadcast together; a value clip that is not around the old value; γ missing from the TD error",
    ),
    "baseline": Property(
        "a state's value is subtracted from its return",
        "returns used in place of advantages; a critic that does not learn",
    ),
    "rollout's end": Property(
        "the last step of a rollout counts the next state's value",
        "zero, or the value of the last stored observation, used after the last step",
    ),
    "time limits": Property(
        "a time limit counts the value of the state reached",
        "truncated treated as terminated; the value of the reset observation in place of the final one's; "
        "truncated winning when both flags are set",
    ),
}

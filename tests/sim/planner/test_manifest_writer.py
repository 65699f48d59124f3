from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config.spec import API_VERSION, KIND
from baton_sim.planner.output.manifest import rewritten

HEAD = f"# Owned by the search team\napiVersion: {API_VERSION}\nkind: {KIND}\n"
POOL = f"""{HEAD}metadata:
  name: chat  # also in the gateway's route
  annotations:
    note: |  # for people
      # not a comment
    link: "a#b # c"
spec:
  # Pinned after the incident.
  model: {{source: org/model}}  # gated
  prefill:
    replicas: 1  # one is enough at night
    maxReplicas: 4  # the quota
  decode:
    template:
      spec:
        tolerations:
        # spot nodes
        - key: spot  # cheap
  # routing: {{disaggregate: auto}}
"""
CHANGES = {"prefill": {"replicas": 3, "maxReplicas": None}, "decode": {"replicas": 2}}


def test_comments_stay_with_their_fields():
    expected = (
        POOL.replace("    maxReplicas: 4  # the quota\n", "")
        .replace("  prefill:\n    replicas: 1", "  # the quota\n  prefill:\n    replicas: 3")
        .replace("  # routing", "    replicas: 2\n# routing")
    )
    assert rewritten(POOL, CHANGES) == expected


def test_the_examples_keep_every_comment():
    texts = [path.read_text() for path in Path(__file__).parents[3].glob("examples/*.yaml")]
    pools = [text for text in texts if f"kind: {KIND}" in text]
    assert pools
    for text in pools:
        new = rewritten(text, CHANGES)
        assert [line.partition("#")[2] for line in text.splitlines() if line.partition("#")[2] not in new] == []


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.recursive(
        st.text("ab #:'\"\n|\u2028", max_size=8),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    ),
    st.sampled_from([None, "|", ">", "'", '"']),
    st.booleans(),
)
def test_no_comment_is_lost_and_none_changes_a_value(value, style, flow):
    extra = yaml.safe_dump({"extra": value}, default_style=style, default_flow_style=flow, allow_unicode=True, width=9)
    extra = extra.removesuffix("...\n")
    lines = (f"{HEAD}spec: {{}}\nmore:\n" + "".join(f"  {line}" for line in extra.splitlines(True))).split("\n")
    before, marks = yaml.safe_load("\n".join(lines)), []
    for number, line in enumerate(lines):
        lines[number] = f"{line} # mark {number}."
        try:
            harmless = yaml.safe_load("\n".join(lines)) == before
        except yaml.YAMLError:
            harmless = False
        if harmless:
            marks.append(f"# mark {number}.")
        else:
            lines[number] = line
    new = rewritten("\n".join(lines), {"decode": {"replicas": 2}})
    assert yaml.safe_load(new) == before | {"spec": {"decode": {"replicas": 2}}}
    assert all(new.count(mark) == 1 for mark in marks)

"""Every parser of untrusted text accepts or rejects any input, in linear time."""

import contextlib
import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca import BadInput, Message
from si2ca._plugins.judges.reply_parser import parse_judge_reply
from si2ca._plugins.tasks.contest_statement import ContestStatement
from si2ca.core.environments.shell import make_shell_action
from si2ca.core.interfaces.plugin import parse_spec
from si2ca.core.rules import parse_rules
from si2ca.core.tasks.deduplication import get_problem_id
from si2ca.core.tasks.repository.log_parser import parse_log
from si2ca.core.tasks.repository.patches import get_changed_paths, reverse_patch
from si2ca.core.tasks.repository.protected_paths import is_test_path
from si2ca.core.tasks.repository.results import SuiteResult
from si2ca.core.text.code_blocks import extract_code
from si2ca.core.text.reasoning import split_reasoning
from si2ca.core.verifier import framing
from si2ca.core.verifier.rpc import RpcEndpoint


def parse_statement(text):
    statement = ContestStatement(text, [("1\n", "1.5\n")])
    return statement.ignores_case, statement.allows_several_answers, statement.tolerance


def parse_command(text):
    return make_shell_action([text])


def parse_patch(text):
    return get_changed_paths(text), reverse_patch(text)


def match_test_id(test):
    return SuiteResult.from_outcomes([(test, "passed")]).find_matches([test])


def parse_test_log(text):
    return SuiteResult.from_outcomes(parse_log(text))


def parse_verdict(text):
    return parse_judge_reply(Message(role="assistant", content=text), "a", [])


FRAGMENTS = {
    parse_spec: "a~:~,~=~ ",
    parse_rules: "draw ~2~0~ samples ~ if ~turn~<=~writes~ and ~;",
    extract_code: "```~`~python~bash~<<E~E~'~'''~\n~\r\n~ ",
    split_reasoning: "```~`~python~<think>~</think>~\n~ ",
    parse_command: "git ~find ~-exec ~sh -c ~python ~-W ~'~\"~\\~>~&~<<E~\n~$(~)~;~ ",
    parse_patch: 'diff --git ~--- ~+++ ~"a/~"~\\~\\x~\\777~\\N~\n~@@ -1 +1 @@\n~-',
    parse_test_log: "PASSED ~a::b~ ... ~ok~a (b)~FAIL: ~\n~\x1b[~test_a ",
    parse_statement: "\nInput\n~\nOutput\n~1~&#~error of ~10^-~0.0",
    parse_verdict: '{"a":~{~}~[~"~\\ud83d~,"justification":~1',
}


@pytest.mark.parametrize("parse", FRAGMENTS)
@given(data=st.data())
def test_any_text_is_parsed_or_rejected(parse, data):
    fragments = st.sampled_from(FRAGMENTS[parse].split("~")) | st.text(max_size=2)
    with contextlib.suppress(BadInput):
        parse("".join(data.draw(st.lists(fragments, min_size=3))))


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (extract_code, "```" + "a" * 100_000 + "`"),
        (extract_code, "```bash\n" + "cat <<E '\n```\n((\"" * 10_000),
        (extract_code, "```\n" + "\\'" * 50_000 + "' ''' \n" * 10_000),
        (split_reasoning, "a <think> b </think> c\n```\n" * 10_000),
        (parse_command, "git " + "-c " * 1000 + "x"),
        (parse_command, "find " + "-exec find " * 800),
        (parse_command, "sed '" + "\n" * 100_000 + "'"),
        (parse_command, "awk " + "print\\ " * 1400),
        (parse_command, "cat <<E\n" + "$a " * 50_000 + "\nE"),
        (parse_patch, "GIT binary patch\nliteral 1\na\n" * 10_000),
        (parse_patch, "@@ -1," + "1" * 5000 + " +1 @@"),
        (parse_statement, "Input\n&#" + "1" * 5000 + "\nOutput\n1"),
        (match_test_id, "a::" + "[/" * 50_000),
        (get_problem_id, "0" * 50_000 + "x"),
        (is_test_path, "_test" * 30_000 + "\n/a"),
    ],
    ids=range(15),
)
def test_repetitive_input_is_parsed_quickly(parse, text):
    start = time.thread_time()
    parse(text)
    assert time.thread_time() - start < 2


class ConnectionBrokenError(Exception):
    pass


class Receiver(RpcEndpoint):
    is_guarded = True

    def make_connection_error(self, error):
        return ConnectionBrokenError()


TAGS = ["tuple", "type", "seen", "value", "container", "class", "object", "error", "function"]
NAMES = ["builtins.list", "builtins.dict", "builtins.range", "builtins.type", "os.system"]
ENCODED_VALUES = st.recursive(
    st.none() | st.integers(0, 5) | st.sampled_from([*NAMES, []]),
    lambda inner: st.builds(lambda a, b: [a, *b], st.sampled_from(TAGS), st.lists(inner)),
    max_leaves=8,
)


@given(encoded=ENCODED_VALUES, truncate_at=st.sampled_from([None, None, None, 2, -1]))
def test_any_message_from_a_solution_decodes_or_breaks_the_connection(encoded, truncate_at):
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor), open(write_descriptor, "wb") as pipe:
        pipe.write(
            framing.encode_frame(framing.encode_json(["return", None, [], [], encoded]))[
                :truncate_at
            ]
        )
        pipe.close()
        with contextlib.suppress(ConnectionBrokenError):
            Receiver(read_descriptor).wait_for_response()
            assert truncate_at is None

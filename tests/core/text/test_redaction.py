"""Keys are recognized by their context or format, and model names are not mistaken for them."""

import pytest

from si2ca.cli import run_command_line
from si2ca.core.text.redaction import redact_secrets


@pytest.mark.parametrize(
    "command",
    [
        "agent --api-key CANARY1234",
        "agent --api_key=CANARY1234 --print",
        "agent --auth-token 'CANARY1234'",
        "env SERVICE_PASSWORD=CANARY1234 agent",
        "curl -H 'x-api-key: CANARY1234'",
        "curl -H 'Authorization: Bearer CANARY1234'",
        "agent --url 'http://127.0.0.1/v1?a=b&key=CANARY1234'",
        "agent sk-proj-CANARY1234",
        "agent /gateway/sk-CANARY1234abcdefghijklmn",
    ],
)
def test_a_key_in_a_command_is_rejected_and_appears_nowhere(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    assert run_command_line(["compete", "starter", f"--teacher=command:{command}"]) == 2
    output = "".join(capsys.readouterr())
    assert "environment variables" in output and "CANARY" not in output
    assert not any(b"CANARY" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


@pytest.mark.parametrize(
    "spec",
    [
        "local:./ckpt/sk-lora-rank32",
        "local:sk-lora-rank32",
        "openai/sk-finetuned-model",
        "local:HuggingFaceTB/SmolLM2-135M",
        "command:agent --model sk-lora-rank32 --max-tokens 100000000 --stop-token end_of_turn",
        "command:agent --tokenizer gpt2-medium --api-key-file credentials.txt --api-key EMPTY",
        """command:sh -c 'agent --api-key "$AGENT_KEY"'""",
        "openai/name,key_variable=MY_SERVER_KEY",
    ],
)
def test_a_model_name_is_not_a_secret(monkeypatch, spec):
    monkeypatch.setenv("TOKENIZER_NAME", "HuggingFaceTB/SmolLM2-135M")
    monkeypatch.setenv("TOKENIZER", "HuggingFaceTB/SmolLM2-135M")
    assert redact_secrets(spec) == spec


@pytest.mark.parametrize("name", ["HF_TOKEN", "PGPASSWORD", "OPENAI_API_KEY_2", "APIKEY"])
def test_the_value_of_a_secret_variable_is_redacted(monkeypatch, name):
    monkeypatch.setenv(name, "CANARY1234")
    assert redact_secrets("got CANARY1234.") == "got [redacted]."

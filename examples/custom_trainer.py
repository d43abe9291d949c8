"""A minimal trainer, with loss on all tokens and no checkpoints.

si2ca train full-text sft.jsonl --plugin custom_trainer.py --model MODEL --out student
"""

from pydantic import Field

from si2ca import BadInput, Conversation, Trainer, TrainerOutput, TrainingJob, hookimpl


class FullTextTrainer(Trainer):
    """Train all weights for one epoch, with one conversation per step."""

    learning_rate: float = Field(1e-5, gt=0, description="AdamW learning rate.")

    def train(self, job: TrainingJob[Conversation]) -> TrainerOutput:
        if any(message.tool_calls for example in job.examples for message in example.messages):
            raise BadInput("full-text does not support tool calls: curate with --tool-calls fenced")

        # Importing these here keeps the commands that do not train fast.
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.manual_seed(job.seed)
        tokenizer = AutoTokenizer.from_pretrained(job.model)
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.learning_rate)
        curve = []
        for step, example in enumerate(job.examples, start=1):
            messages = [{"role": m.role, "content": m.content} for m in example.messages]
            inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
            loss = model(input_ids=inputs["input_ids"], labels=inputs["input_ids"]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append({"step": step, "loss": loss.item()})

        model.save_pretrained(job.output_directory)
        tokenizer.save_pretrained(job.output_directory)
        return TrainerOutput(
            examples=len(job.examples),
            validation_examples=0,
            steps=len(curve),
            best_step=len(curve),
            metric="loss",
            curve=curve,
        )


@hookimpl
def si2ca_trainers() -> dict[str, type[Trainer]]:
    return {"full-text": FullTextTrainer}

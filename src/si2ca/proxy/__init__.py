"""The proxy of `si2ca serve proxy`, which gives an external agent self-judgement."""

"""The verifier: runs tests against a solution. Every executor uses it.

`blocking_pool`, `bootstrap`, `connection`, `cpp`, `messages` and `pool` run in the si2ca process.
The other modules run in the interpreter of the solution, so they use only the standard library of
Python 3.8. `bootstrap` sends neither subpackages nor modules whose name starts with an underscore,
so this package must stay flat.

A worker consists of four processes:

    supervisor ── tester    holds the tests and the expected values, and decides the verdicts
               └─ zygote    never receives a test; forks a job before the solution is known
                    └─ job  runs the solution, which the tester calls through `rpc`

Tests that only compare results with literals (see `literal_suite`) use the lighter `literal_rpc`.
Tests that need more than that (see `runner_selection`) are sent to the job instead, which runs
them under real pytest and a `guard`.

The `detail` of a verdict is shown to the policy in repair mode, so it is part of request cache
keys. Do not reword it, or the message of any exception that test code or a solution can receive.
"""

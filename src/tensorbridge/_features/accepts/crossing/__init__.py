"""An `accepts` call as one operation in the caller's autodiff or graph.

The caller's backend attaches an `Operation`, and the callee's backend transforms the function, so three frameworks
need three adapters and not six. A derivative or a batch of an operation is the same function under one more transform,
and is attached in the same way. That is why they nest. docs/architecture.md follows one gradient through these files.

    _function    the call as an immutable function of a flat list, and the way into the callee's framework
    _record      what its first run showed, and what each run leaves for its derivatives
    _crossing    the two together, under the callee's transforms
    _operation   what the caller's backend sees: how operations derive, and how their outputs get back
    _evaluation  the three ways to evaluate one: a first run, its kept pullback, or a replay
    _transforms  batches and derivatives as data, and what each does to a function
    _custom_vjp  the derivative that vjp= gives
    _reruns      running again without side effects, and checking that it was the same run
    _samples     runs on sample values, for what a graph must know in advance
    _shapes      the shapes of results, for a graph
"""

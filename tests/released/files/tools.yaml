tools:
  - class_name: tests.released.plugins.Probe
    config: {size: 1}
    tool_schema: {type: function, function: {name: probe, description: Probes., parameters: {type: object}}}

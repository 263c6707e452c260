- id: gpustream-validate
  name: gpustream validate
  description: Checks GPU configs against the cards that they will run on.
  entry: gpustream validate
  language: python
  # pip takes this as an option. The checks need no compiled core, so the hook needs no compiler.
  additional_dependencies: ["--config-settings=wheel.cmake=false"]
  # Set `files` for manifests and scripts, or where other kinds of .pbtxt stand beside the configs.
  files: (\.pbtxt|slices\.toml|(session|platform)[^/]*\.(config|conf))$
  # One run, so that --each prints one table.
  require_serial: true

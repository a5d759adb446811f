# Sets FUSEGRAD_TORCH_ROOT to PyTorch's folder, and FUSEGRAD_TORCH_CUDA to its CUDA version, if any.
find_package(Python REQUIRED COMPONENTS Interpreter)
# Finding the folder without importing PyTorch is quicker, and needs none of its libraries.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE FUSEGRAD_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS ${FUSEGRAD_TORCH_ROOT}/version.py line REGEX "^cuda[: ]")
string(REGEX MATCH "[0-9]+\\.[0-9]+" FUSEGRAD_TORCH_CUDA "${line}")

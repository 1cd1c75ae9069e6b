// One more thread for a model. It stays inside the WebAssembly until the model is disposed of.
import { joinParent } from "./host.js";

joinParent().then(({ message, answer, end }) => {
  let exports;
  try {
    const { module, memory, index, stackTop } = message;
    ({ exports } = new WebAssembly.Instance(module, { env: { memory } }));
    exports.__stack_pointer.value = stackTop;
    answer(true);
    exports.serve(index);
  } catch {
    if (exports) exports.stop();
    else answer(false);
  }
  end();
});

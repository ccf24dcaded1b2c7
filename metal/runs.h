// Loads and stores of neighbours in memory. basics.h includes this, and CUDA replaces it.
//
// They are read and written one by one, since an input may start at any element, and the compiler
// joins those accesses into wide ones. CUDA needs a run to lie a multiple of `widest_run(Count, 8)`
// elements from its array's start.

template <int Count, typename Pointer>
MK_INLINE Run<Count> load_run(Pointer from) {
  Run<Count> run;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) run.at[i] = static_cast<float>(from[i]);
  return run;
}

template <int Count, typename Element>
MK_INLINE void store_run(Run<Count> run, device Element* to) {
  MK_UNROLL
  for (int i = 0; i < Count; ++i) to[i] = static_cast<Element>(run.at[i]);
}

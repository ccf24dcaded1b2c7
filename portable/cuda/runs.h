// Takes the place of Metal's file of this name. In a loop NVIDIA's compiler loses track of how a
// pointer is aligned, so a run is moved as one object whose type tells it.

template <int Count, typename Element>
struct alignas(kAligned ? widest_run(Count * sizeof(Element), kAlignment)
                        : sizeof(Element)) Stored {
  Element at[Count];
};

template <int Count, typename Element>
MK_INLINE Run<Count> load_run(const Element* from) {
  typedef Stored<Count, Element> Whole;
  const Whole stored = *reinterpret_cast<const Whole*>(known_aligned<alignof(Whole)>(from));
  Run<Count> run;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) run.at[i] = static_cast<float>(stored.at[i]);
  return run;
}

template <int Count, typename Element>
MK_INLINE void store_run(Run<Count> run, Element* to) {
  typedef Stored<Count, Element> Whole;
  Whole stored;
  MK_UNROLL
  for (int i = 0; i < Count; ++i) stored.at[i] = static_cast<Element>(run.at[i]);
  *reinterpret_cast<Whole*>(known_aligned<alignof(Whole)>(to)) = stored;
}

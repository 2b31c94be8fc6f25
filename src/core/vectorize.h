// For the plain loops that run at load, outside the kernel tables: the compiler builds a second
// copy for AVX2 and the dynamic loader picks one. Contraction is off, so both give the same bits.
// ThreadSanitizer is not yet running when the loader picks.
#pragma once

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define ABYSSAL_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define ABYSSAL_VECTORIZED
#endif

// For what such a function or a kernel calls, which must be compiled as part of it.
#define ABYSSAL_INLINE inline __attribute__((always_inline))

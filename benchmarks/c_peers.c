/* Hand-written OpenMP forms of five workloads, with hand-written backward passes. They check no
   index, and show roughly where the limit lies. */
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef const float *restrict in;
typedef const int32_t *restrict ints;
typedef float *restrict out;

enum { AHEAD = 16, CHUNK = 1024, LANES = 16, STEPS = 64 };

/* In a parallel region: add each thread's private copy into `total`, and free it. */
static void merge(out total, float *own, long n) {
#pragma omp single
  memset(total, 0, n * sizeof(float));
#pragma omp critical
  for (long i = 0; i < n; i++) total[i] += own[i];
  free(own);
}

void histogram(long n, long bins, ints x, int32_t *counts) {
  memset(counts, 0, bins * sizeof(int32_t));
#pragma omp parallel for reduction(+ : counts[:bins])
  for (long i = 0; i < n; i++) counts[x[i]]++;
}

/* y[to] += w * x[from], where each thread owns a range of y. With `other`, also dw = x . other. */
static void propagate(long edges, long nodes, long width, in x, in w, ints from, ints to, out y,
                      in other, out dw) {
#pragma omp parallel
  {
    long t = omp_get_thread_num(), threads = omp_get_num_threads();
    long low = nodes * t / threads, high = nodes * (t + 1) / threads, mine[CHUNK + 1];
    memset(y + low * width, 0, (high - low) * width * sizeof(float));
    for (long start = 0; start < edges; start += CHUNK) {
      long count = 0, end = start + CHUNK < edges ? start + CHUNK : edges;
      for (long e = start; e < end; e++) {
        mine[count] = e;
        count += (to[e] >= low) & (to[e] < high);
      }
      for (long i = 0; i < count; i++) {
        long e = mine[i], later = mine[i + AHEAD < count ? i + AHEAD : i];
        for (long k = 0; k < width; k += 16) {
          __builtin_prefetch(x + from[later] * width + k);
          __builtin_prefetch(y + to[later] * width + k, 1);
          if (other) __builtin_prefetch(other + to[later] * width + k);
        }
        in source = x + from[e] * width;
        out target = y + to[e] * width;
        float weight = w[e], total = 0;
#pragma omp simd
        for (long k = 0; k < width; k++) target[k] += weight * source[k];
        if (!other) continue;
#pragma omp simd reduction(+ : total)
        for (long k = 0; k < width; k++) total += source[k] * other[to[e] * width + k];
        dw[e] = total;
      }
    }
  }
}

void message_passing(long edges, long nodes, long width, in x, in w, ints src, ints dst, out y) {
  propagate(edges, nodes, width, x, w, src, dst, y, NULL, NULL);
}

void message_passing_backward(long edges, long nodes, long width, in x, in w, ints src, ints dst,
                              in g, out dx, out dw) {
  propagate(edges, nodes, width, g, w, dst, src, dx, x, dw);
}

void splat(long n, long side, in points, in values, out image) {
#pragma omp parallel
  {
    float *own = calloc(side * side, sizeof(float));
#pragma omp for
    for (long k = 0; k < n; k++) {
      int i = points[2 * k], j = points[2 * k + 1];
      float u = points[2 * k] - i, v = points[2 * k + 1] - j, *at = own + i * side + j;
      float top = (1 - u) * values[k], bottom = u * values[k];
      at[0] += top * (1 - v), at[1] += top * v;
      at[side] += bottom * (1 - v), at[side + 1] += bottom * v;
    }
    merge(image, own, side * side);
  }
}

void splat_backward(long n, long side, in points, in values, in g, out dpoints, out dvalues) {
#pragma omp parallel for simd
  for (long k = 0; k < n; k++) {
    int i = points[2 * k], j = points[2 * k + 1], at = i * (int)side + j;
    float u = points[2 * k] - i, v = points[2 * k + 1] - j;
    float a = g[at], b = g[at + 1], c = g[at + (int)side], d = g[at + (int)side + 1];
    float top = a + v * (b - a), bottom = c + v * (d - c);
    dvalues[k] = top + u * (bottom - top);
    dpoints[2 * k] = values[k] * (bottom - top);
    dpoints[2 * k + 1] = values[k] * ((1 - u) * (b - a) + u * (d - c));
  }
}

void csr_matvec(long rows, in data, in x, ints indices, ints indptr, ints row_of, out y) {
#pragma omp parallel for
  for (long row = 0; row < rows; row++) {
    float total = 0;
    for (long k = indptr[row]; k < indptr[row + 1]; k++) total += data[k] * x[indices[k]];
    y[row] = total;
  }
}

void csr_matvec_backward(long rows, in data, in x, ints indices, ints indptr, ints row_of, in g,
                         out ddata, out dx) {
#pragma omp parallel
  {
    float *own = calloc(rows, sizeof(float));
#pragma omp for
    for (long row = 0; row < rows; row++)
      for (long k = indptr[row]; k < indptr[row + 1]; k++) {
        ddata[k] = g[row] * x[indices[k]];
        own[indices[k]] += g[row] * data[k];
      }
    merge(dx, own, rows);
  }
}

/* The scan takes LANES channels at a time, so its width must be a multiple of that. */
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t bits __attribute__((vector_size(4 * LANES)));

/* For arguments from -80 to 80. */
static inline vec vexp(vec x) {
  vec shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec p = 1 + r * (1 + r * (.5f + r * (.1666657f + r * (.0416669f + r * (.008369f + r / 720)))));
  return (vec)((bits)p + ((bits)shifted << 23));
}

static inline float vsum(vec x) {
  x += __builtin_shuffle(x, (bits){8, 9, 10, 11, 12, 13, 14, 15});
  x += __builtin_shuffle(x, (bits){4, 5, 6, 7});
  x += __builtin_shuffle(x, (bits){2, 3});
  return x[0] + x[1];
}

#define AT(array, t) (*(vec *)(array + (i * length + (t)) * width + d))
#define STATE(array, t) array[(i * length + (t)) * state + n]
#define START(rate, h)                                                \
  for (long n = 0; n < state; n++) {                                  \
    for (long k = 0; k < LANES; k++) rate[n][k] = a[(d + k) * state + n]; \
    h[n] = (vec){0};                                                  \
  }

void selective_scan(long batch, long length, long width, long state, in x, in delta, in a, in b,
                    in c, out y) {
#pragma omp parallel for collapse(2)
  for (long i = 0; i < batch; i++)
    for (long d = 0; d < width; d += LANES) {
      vec rate[state], h[state];
      START(rate, h)
      for (long t = 0; t < length; t++) {
        __builtin_prefetch(&AT(x, t + 8)), __builtin_prefetch(&AT(delta, t + 8));
        __builtin_prefetch(&AT(y, t + 8), 1);
        vec dt = AT(delta, t), push = dt * AT(x, t), total = {0};
        for (long n = 0; n < state; n++) {
          h[n] = vexp(dt * rate[n]) * h[n] + push * STATE(b, t);
          total += h[n] * STATE(c, t);
        }
        AT(y, t) = total;
      }
    }
}

void selective_scan_backward(long batch, long length, long width, long state, in x, in delta, in a,
                             in b, in c, in g, out dx, out ddelta, out da, out db, out dc) {
  memset(da, 0, width * state * sizeof(float));
#pragma omp parallel for
  for (long i = 0; i < batch; i++) {
    long chunks = (length + STEPS - 1) / STEPS;
    vec(*starts)[state] = malloc((chunks + 1) * state * sizeof(vec));
    memset(db + i * length * state, 0, length * state * sizeof(float));
    memset(dc + i * length * state, 0, length * state * sizeof(float));
    for (long d = 0; d < width; d += LANES) {
      vec rate[state], drate[state], dh[state], h[STEPS + 1][state], decay[STEPS][state];
      START(rate, dh)
      for (long n = 0; n < state; n++) h[0][n] = drate[n] = dh[n];
      for (long t = 0; t < length; t++) {
        __builtin_prefetch(&AT(x, t + 8)), __builtin_prefetch(&AT(delta, t + 8));
        if (t % STEPS == 0) memcpy(starts[t / STEPS], h[0], sizeof h[0]);
        vec dt = AT(delta, t), push = dt * AT(x, t);
        for (long n = 0; n < state; n++)
          h[0][n] = vexp(dt * rate[n]) * h[0][n] + push * STATE(b, t);
      }
      for (long first = (chunks - 1) * STEPS; first >= 0; first -= STEPS) {
        long count = length - first < STEPS ? length - first : STEPS;
        memcpy(h[0], starts[first / STEPS], sizeof h[0]);
        for (long s = 0, t = first; s < count; s++, t++) {
          __builtin_prefetch(&AT(x, t + 8)), __builtin_prefetch(&AT(delta, t + 8));
          __builtin_prefetch(&AT(g, t)), __builtin_prefetch(&AT(dx, t), 1);
          __builtin_prefetch(&AT(ddelta, t), 1);
          vec dt = AT(delta, t), push = dt * AT(x, t);
          for (long n = 0; n < state; n++) {
            decay[s][n] = vexp(dt * rate[n]);
            h[s + 1][n] = decay[s][n] * h[s][n] + push * STATE(b, t);
          }
        }
        for (long s = count - 1, t = first + s; s >= 0; s--, t--) {
          vec dt = AT(delta, t), push = dt * AT(x, t), dy = AT(g, t), dpush = {0}, ddt = {0};
          for (long n = 0; n < state; n++) {
            vec total = dh[n] + dy * STATE(c, t);
            STATE(dc, t) += vsum(dy * h[s + 1][n]);
            STATE(db, t) += vsum(total * push);
            dpush += total * STATE(b, t);
            dh[n] = total * decay[s][n];
            vec inner = dh[n] * h[s][n];
            ddt += inner * rate[n], drate[n] += inner * dt;
          }
          AT(dx, t) = dpush * dt;
          AT(ddelta, t) = ddt + dpush * AT(x, t);
        }
      }
#pragma omp critical
      for (long n = 0; n < state; n++)
        for (long k = 0; k < LANES; k++) da[(d + k) * state + n] += drate[n][k];
    }
    free(starts);
  }
}

template <int Bytes> struct Register { typedef u32 Unsigned; typedef s32 Signed; };
template <> struct Register<8> { typedef u64 Unsigned; typedef s64 Signed; };

// HLO's arithmetic on a B-bit integer held, extended, in T. It wraps, so it is done unsigned.
template <class T, int B> struct Int {
  typedef typename Register<sizeof(T)>::Unsigned U;
  typedef typename Register<sizeof(T)>::Signed S;
  static constexpr int spare = 8 * sizeof(U) - B;
  static constexpr bool is_signed = T(-1) < T(1);
  static constexpr U greatest = ~U(0) >> spare >> (is_signed ? 1 : 0);

  static U bits(T x) { return U(x) << spare >> spare; }
  static S extended(U x) { return S(x << spare) >> spare; }
  static T wrap(U x) { return is_signed ? T(extended(x)) : T(bits(T(x))); }

  static T add(T a, T b) { return wrap(U(a) + U(b)); }
  static T subtract(T a, T b) { return wrap(U(a) - U(b)); }
  static T multiply(T a, T b) { return wrap(U(a) * U(b)); }
  static T negate(T a) { return wrap(U(0) - U(a)); }
  static T abs(T a) { return S(a) < 0 ? negate(a) : a; }
  static T sign(T a) { return T((S(a) > 0) - (S(a) < 0)); }
  static T maximum(T a, T b) { return a < b ? b : a; }
  static T minimum(T a, T b) { return b < a ? b : a; }
  static T not_(T a) { return wrap(~U(a)); }
  static T and_(T a, T b) { return a & b; }
  static T or_(T a, T b) { return a | b; }
  static T xor_(T a, T b) { return a ^ b; }

  static bool is_minus_one(T a) { return is_signed && S(a) == -1; }
  static T divide(T a, T b) { return b == 0 ? wrap(~U(0)) : is_minus_one(b) ? negate(a) : T(a / b); }
  static T remainder(T a, T b) { return b == 0 ? a : is_minus_one(b) ? T(0) : T(a % b); }

  static T power(T base, T exponent) {
    if (is_signed && S(exponent) < 0) return base == 1;
    U result = 1, factor = U(base);
#pragma unroll 1
    for (U rest = bits(exponent); rest; rest >>= 1, factor *= factor) {
      if (rest & 1) result *= factor;
    }
    return wrap(result);
  }

  static T shift_left(T a, T n) { return bits(n) < B ? wrap(U(a) << bits(n)) : T(0); }
  static T shift_right_logical(T a, T n) { return bits(n) < B ? wrap(bits(a) >> bits(n)) : T(0); }
  static T shift_right_arithmetic(T a, T n) {
    return wrap(U(extended(U(a)) >> (bits(n) < B ? bits(n) : U(B - 1))));
  }
  static T popcnt(T a) { return wrap(B == 64 ? __popcll(bits(a)) : __popc(u32(bits(a)))); }
  static T count_leading_zeros(T a) { return wrap(B == 64 ? __clzll(bits(a)) : __clz(int(bits(a))) - spare); }
  static T mulhi(T a, T b) {
    if (B == 64) return is_signed ? T(__mul64hi(a, b)) : T(__umul64hi(a, b));
    return wrap(U(u64(s64(a)) * u64(s64(b)) >> B % 64));
  }

  template <class F> static T saturate(F x) {
    const F limit = F(greatest / 2 + 1) * (greatest ? 2 : 1);  // greatest + 1, which F holds exactly
    if (x != x) return 0;
    if (x >= limit) return T(greatest);
    if (x <= (is_signed ? -limit : F(0))) return is_signed ? wrap(greatest + 1) : T(0);
    return is_signed ? T(S(x)) : T(U(x));
  }
};

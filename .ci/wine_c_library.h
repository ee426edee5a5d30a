// What libc++ expects of Microsoft's C headers, and Wine's copy of them lacks.
#pragma clang system_header
#include <corecrt.h>

struct timespec {
  time_t tv_sec;
  long tv_nsec;
};
#define MB_CUR_MAX 2
int _islower_l(int, _locale_t), _isupper_l(int, _locale_t);
float _strtof_l(const char*, char**, _locale_t);
double _strtod_l(const char*, char**, _locale_t);

#include <math.h>
#undef isfinite
#undef isinf
#undef isnan
#undef signbit
bool isfinite(float), isinf(float), isnan(float), signbit(float);
bool isfinite(double), isinf(double), isnan(double), signbit(double);
bool isfinite(long double), isinf(long double), isnan(long double), signbit(long double);

// Rust's standard library gets its random numbers from this function, which Windows 10 has and Debian 12's Wine has not.

#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T len) { return RtlGenRandom(data, (ULONG)len); }

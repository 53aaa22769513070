// The operand lists of wgmma for each tile width. Inline assembly takes only literal text, so they are spelled out.
#pragma once

// RC_NAMES_n is the text for the n / 2 sums that a thread holds of a tile n wide, and RC_SUMS_n their operands.
#define RC_FOUR(kind, d, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define RC_EIGHT(kind, d, i) RC_FOUR(kind, d, i), RC_FOUR(kind, d, i + 4)
#define RC_SIXTEEN(kind, d, i) RC_EIGHT(kind, d, i), RC_EIGHT(kind, d, i + 8)

#define RC_NAMES_8 "%0, %1, %2, %3"
#define RC_NAMES_16 RC_NAMES_8 ", %4, %5, %6, %7"
#define RC_NAMES_32 RC_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RC_NAMES_48 RC_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define RC_NAMES_64 RC_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define RC_NAMES_80 RC_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define RC_NAMES_96 RC_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define RC_NAMES_128 RC_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RC_NAMES_160 RC_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define RC_NAMES_192 RC_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define RC_NAMES_224 \
  RC_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define RC_NAMES_256 \
  RC_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define RC_SUMS_8(kind, d) RC_FOUR(kind, d, 0)
#define RC_SUMS_16(kind, d) RC_SUMS_8(kind, d), RC_FOUR(kind, d, 4)
#define RC_SUMS_32(kind, d) RC_SUMS_16(kind, d), RC_EIGHT(kind, d, 8)
#define RC_SUMS_48(kind, d) RC_SUMS_32(kind, d), RC_EIGHT(kind, d, 16)
#define RC_SUMS_64(kind, d) RC_SUMS_48(kind, d), RC_EIGHT(kind, d, 24)
#define RC_SUMS_80(kind, d) RC_SUMS_64(kind, d), RC_EIGHT(kind, d, 32)
#define RC_SUMS_96(kind, d) RC_SUMS_80(kind, d), RC_EIGHT(kind, d, 40)
#define RC_SUMS_128(kind, d) RC_SUMS_96(kind, d), RC_SIXTEEN(kind, d, 48)
#define RC_SUMS_160(kind, d) RC_SUMS_128(kind, d), RC_SIXTEEN(kind, d, 64)
#define RC_SUMS_192(kind, d) RC_SUMS_160(kind, d), RC_SIXTEEN(kind, d, 80)
#define RC_SUMS_224(kind, d) RC_SUMS_192(kind, d), RC_SIXTEEN(kind, d, 96)
#define RC_SUMS_256(kind, d) RC_SUMS_224(kind, d), RC_SIXTEEN(kind, d, 112)

// The names of the six operands that follow the sums.
#define RC_REST_8 "%4", "%5", "%6", "%7", "%8", "%9"
#define RC_REST_16 "%8", "%9", "%10", "%11", "%12", "%13"
#define RC_REST_32 "%16", "%17", "%18", "%19", "%20", "%21"
#define RC_REST_48 "%24", "%25", "%26", "%27", "%28", "%29"
#define RC_REST_64 "%32", "%33", "%34", "%35", "%36", "%37"
#define RC_REST_80 "%40", "%41", "%42", "%43", "%44", "%45"
#define RC_REST_96 "%48", "%49", "%50", "%51", "%52", "%53"
#define RC_REST_128 "%64", "%65", "%66", "%67", "%68", "%69"
#define RC_REST_160 "%80", "%81", "%82", "%83", "%84", "%85"
#define RC_REST_192 "%96", "%97", "%98", "%99", "%100", "%101"
#define RC_REST_224 "%112", "%113", "%114", "%115", "%116", "%117"
#define RC_REST_256 "%128", "%129", "%130", "%131", "%132", "%133"
